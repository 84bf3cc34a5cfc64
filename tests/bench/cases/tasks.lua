local bench = require "bench.bench"

local function run()
  local cache, last = bench.new_cache(), nil
  local paths = bench.run("batch", cache, "tiny", 200).paths
  local tasks, coroutines, task_ratio = bench.paired(11, function()
    last = bench.run("tasks", cache)
    return last.tasks
  end, function()
    return last.coroutines
  end)
  local memo, dlopen, memo_ratio = bench.paired(41, function()
    return bench.run("tasks", cache).memo
  end, function()
    return bench.floor(paths) / #paths
  end)
  bench.time("10,000 no-op tasks, started and waited for", tasks)
  bench.time("10,000 bare coroutines", coroutines)
  bench.time("a memo hit", memo)
  bench.time("a dlopen", dlopen)
  bench.figure("tasks / coroutines", task_ratio, "<= 10")
  bench.figure("memo hit / dlopen", memo_ratio, "<= 1")
end

return { title = "tasks and memos", run = run }

local bench = require "bench.bench"

local function run()
  local cache, last = bench.new_cache(), nil
  local function field(name)
    return function()
      return last[name]
    end
  end
  local paths = bench.run("batch", cache, "tiny", 200).paths
  local tasks, coroutines, memo, dlopen = bench.medians(
    11,
    function()
      last = bench.run("tasks", cache)
      return last.tasks
    end,
    field "coroutines",
    field "memo",
    function()
      return bench.floor(paths) / #paths
    end
  )
  bench.time("10,000 no-op tasks, started and waited for", tasks)
  bench.time("10,000 bare coroutines", coroutines)
  bench.time("a memo hit", memo)
  bench.time("a dlopen", dlopen)
  bench.figure("tasks / coroutines", tasks / coroutines, "<= 10")
  bench.figure("memo hit / dlopen", memo / dlopen, "<= 1")
end

return { title = "tasks and memos", run = run }

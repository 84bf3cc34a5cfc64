-- Callbacks, and the descriptor with which a host's loop runs kiln's.
local disk = require "support.disk"
local kiln = require "kiln"
local poll = require "posix.poll"
local posix = require "support.posix"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local function is_readable(seconds)
  return poll.rpoll(kiln.fd(), seconds * 1000) == 1
end

--- A host's loop, which calls kiln only when the descriptor says to.
local function run_host(fd, is_done)
  while not is_done() do
    assert(poll.rpoll(fd, 60000) == 1, "the descriptor never became readable")
    kiln.poll()
  end
end

--- Has a future's callback put its arguments in the table that is returned.
local function outcome_of(future)
  local outcome = { calls = 0 }
  future:on_done(function(result, failure)
    outcome.calls = outcome.calls + 1
    outcome.result, outcome.failure = result, failure
  end)
  return outcome
end

local function hosted(fd, future)
  local outcome = outcome_of(future)
  run_host(fd, function()
    return outcome.calls > 0
  end)
  return outcome.result, outcome.failure
end

--- Builds until the file `gate` is in the test's folder.
local function gated()
  local script = 'until [ -e "$0/gate" ]; do sleep 0.01; done'
  local step = { "sh", "-c", script, box.folder, stdout = "out" }
  return kiln.submit("command", { steps = { step }, outputs = { "out" } })
end

local function echo(word)
  return kiln.submit(
    "command",
    { steps = { { "echo", word, stdout = "out" } }, outputs = { "out" } }
  )
end

describe("a callback", function()
  it("gets the result or the error once, during any wait", function()
    local built, cancelled = echo "a", gated()
    local failed = kiln.submit("command", { steps = { { "false" } }, outputs = { "out" } })
    local outcomes = { outcome_of(built), outcome_of(failed), outcome_of(cancelled) }
    cancelled:cancel()
    failed:try()
    assert.same({ calls = 1, result = built:wait() }, outcomes[1])
    assert.equal("compile", outcomes[2].failure.kind)
    assert.equal("cancelled", outcomes[3].failure.kind)
  end)

  it("is not called before on_done returns", function()
    local outcome = outcome_of(kiln.task(tostring, 1))
    assert.equal(0, outcome.calls)
    assert.is_false(kiln.poll())
    assert.same({ calls = 1, result = "1" }, outcome)
  end)

  it("is outside the patch and the task that added it, however long the chain", function()
    local count, salt = 0, nil
    local function again()
      count, salt = count + 1, kiln.config.salt
      if count < 300 then kiln.task(tostring, 1):on_done(again) end
    end
    kiln.config.patch({ salt = "patched" }, function()
      kiln.task(tostring, 1):on_done(again)
      kiln.poll()
    end)
    assert.same({ 300, kiln.config.salt }, { count, salt })
  end)

  it("that fails is a warning, and stops no other", function()
    local future = kiln.task(tostring, "oops")
    future:on_done(error)
    local outcome = outcome_of(future)
    kiln.poll()
    assert.equal(1, outcome.calls)
    assert.matches("a future's callback failed: .*oops", box.warnings[1])
    assert.equal("usage", box.failure(future.on_done, future).kind)
  end)
end)

describe("the descriptor", function()
  it("leads a host through a miss, a hit, a timeout and a yield", function()
    local fd = kiln.fd()
    kiln.poll()
    assert.equal("compiled", hosted(fd, echo "a").outcome)
    assert.equal("cached", hosted(fd, echo "a").outcome)
    local slow = gated()
    assert.equal("timeout", select(2, hosted(fd, kiln.task(slow.wait, slow, 0.05))).kind)
    assert.is_nil(select(2, hosted(fd, kiln.task(coroutine.yield))))
    slow:cancel()
    assert.equal(fd, kiln.fd())
  end)

  it("is not readable while there is nothing to do", function()
    local future = gated()
    assert.is_true(kiln.poll())
    assert.is_false(future:ready())
    assert.is_false(is_readable(0.05))
    box:write("gate", "")
    assert.is_true(is_readable(60))
    assert.is_truthy(hosted(kiln.fd(), future))
    assert.is_false(kiln.poll())
    assert.is_false(is_readable(0.05))
  end)

  it("follows a runner that dies and is started again", function()
    local before = {}
    for _, pid in ipairs(process.children(posix.unistd.getpid())) do
      before[pid] = true
    end
    local fd, future = kiln.fd(), gated()
    kiln.poll()
    for _, pid in ipairs(process.children(posix.unistd.getpid())) do
      if not before[pid] then process.signal(pid, "KILL") end
    end
    assert.is_true(is_readable(60))
    assert.is_false(future:ready())
    box:write("gate", "")
    assert.is_truthy(hosted(fd, future))
  end)

  it("is a new one in a fork, whose work does not wake the parent", function()
    kiln.fd()
    kiln.poll()
    local pid = posix.unistd.fork()
    if pid == 0 then
      pcall(function()
        disk.write(box:path "child", hosted(kiln.fd(), echo "a"):read())
        kiln.task(coroutine.yield)
      end)
      posix.unistd._exit(0)
    end
    posix.sys.wait.wait(pid)
    assert.equal("a\n", disk.read(box:path "child"))
    assert.is_false(is_readable(0))
  end)
end)

it("keeps none of the host's coroutines", function()
  local threads = setmetatable({}, { __mode = "k" })
  local future = gated()
  local function abandon(body, ...)
    local thread = coroutine.create(body)
    assert(coroutine.resume(thread, ...))
    threads[thread] = true
  end
  abandon(kiln.config.patch, { salt = "left" }, coroutine.yield)
  abandon(future.try, future, 0)
  abandon(future.on_done, future, tostring)
  abandon(pcall, kiln.config.patch, {}, function()
    error "traced"
  end)
  collectgarbage()
  collectgarbage()
  assert.is_nil(next(threads))
  future:cancel()
end)

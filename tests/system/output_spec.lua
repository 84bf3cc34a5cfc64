-- Tests a job's input and output when they are huge, or are not UTF-8.
local jobs = require "support.jobs"
local kiln = require "kiln"

local box = jobs.sandbox(before_each, after_each)

local MB = 2 ^ 20

describe("a step that floods its output", function()
  local FLOOD = "echo first >&2; yes | head -c 20000000 >&2; "

  it("has its first and last words kept, within 1 MB", function()
    local log = jobs.submit("a", FLOOD .. "echo last >&2"):wait().log
    local head, dropped, tail = log:match "^(.-)\n%[kiln: (%d+) [^\n]*dropped%]\n(.*)$"
    assert.same({ MB, 20000011 }, { #head + #tail, #head + dropped + #tail })
    assert.same({ "first\n", "y\nlast\n" }, { head:sub(1, 6), tail:sub(-7) })
  end)

  it("loses nothing up to the limit", function()
    assert.equal(MB, #jobs.submit("a", "yes | head -c 1048576 >&2"):wait().log)
  end)

  it("does not have its failure cached when it ends on a full disk", function()
    local script = FLOOD .. "echo text | cat > /dev/full || exit"
    assert.equal("system", jobs.fate(jobs.submit("a", script)))
  end)

  it("for ever still times out", function()
    local _, failure = jobs.submit("a", "yes >&2", { timeout = 0.5 }):try(60)
    assert.matches("within 0.5 s", failure.message:sub(1, 200))
    assert.is_true(#failure.log < MB + 100)
  end)
end)

describe("a compiler that writes its messages in GBK", function()
  it("has its errors passed on intact, from the cache too", function()
    local words = "\180\237\206\243: \0\255\254 %s\n"
    box:write("words", words)
    local compiler = box:write("cc", ("#!/bin/sh\ncat %q >&2; exit 1\n"):format(box:path "words"))
    for _ = 1, 2 do
      local failure = box.failure(kiln.build, "c", { source = "int n;", compiler = compiler })
      assert.same({ "compile", words }, { failure.kind, failure.log })
      assert.equal(words, tostring(failure):sub(1, #words))
    end
  end)
end)

describe("a source", function()
  it("of many megabytes reaches its step", function()
    local source = ("/* filler */\n"):rep(2 ^ 20) .. "int f(void) { return 7; }"
    assert.equal(7, kiln.load("c", { source = source, functions = { f = "int (void)" } }).f())
  end)

  it("over 256 MB is rejected before a runner is started", function()
    local host = box:host [[
      local _, failure = pcall(kiln.build, "c", { source = (" "):rep(2 ^ 28 + 1) })
      print(failure.kind, #process.children(require("posix.unistd").getpid()), failure.message)]]
    assert.matches("^limit\t0\t.*256 MB", host:output())
  end)
end)

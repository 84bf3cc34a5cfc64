-- A backend, a remote store and a search strategy are each one new file, outside kiln's tree.
local disk = require "support.disk"
local fleet = require "support.fleet"
local probe = require "support.probe"

local box = require "support.sandbox"(before_each, after_each)

local BACKEND = [[
  local kiln = require "kiln"
  return {
    name = "sorted",
    options = { file = { type = "path", required = true } },
    plan = function(request)
      return { steps = { { "sort", request.file, stdout = "out" } }, outputs = { "out" } }
    end,
    load = function(artifact) return kiln.files.read(artifact:path()) end,
  }]]

local STORE = [[
  local function exchange(store, operations)
    for _, operation in ipairs(operations) do
      local path = store.folder .. "/" .. operation.kind .. operation.name
      local file, reason = io.open(path, operation.verb == "get" and "rb" or "wb")
      if operation.verb == "get" then
        operation.answer = file and file:read "*a"
      elseif not (file and file:write(operation.value)) then
        operation.refusal = reason or "there is no room"
      end
      if file then file:close() end
    end
  end
  return { open = function(address) return { folder = address.path, exchange = exchange } end }]]

local STRATEGY = "return function(search) search.measure { search.candidates[%d] } end"

before_each(function()
  box:setenv("KILN_PLUGIN_PATH", box:path "mine")
end)

it("a backend is cached, and never stale", function()
  box:write("mine/sorted.lua", BACKEND)
  local script = [[
    local artifact = kiln.build("sorted", { file = "words" })
    io.write(artifact:load(), artifact.outcome)]]
  box:write("words", "b\na\n")
  assert.equal("a\nb\ncompiled", box:run(script))
  assert.equal("a\nb\ncached", box:run(script))
  box:write("words", "c\na\n")
  assert.equal("a\nc\ncompiled", box:run(script))
end)

it("a store carries entries between nodes, and a broken one costs a warning", function()
  box:write("mine/stores/s3.lua", STORE)
  box:write("mine/stores/broken.lua", "return = =")
  probe.define(box:path "value.h", 1)
  disk.make_folder(box:path "nodes")
  disk.make_folder(box:path "bucket")
  local url = "s3://" .. box:path "bucket"
  assert.equal("1 compiled, sum 1", fleet.build(box, url))
  assert.equal("1 remote, sum 1", fleet.build(box, url))
  assert.matches("^1 compiled, sum 1; .*broken.lua:1:", fleet.build(box, "broken://here"))
end)

it("a strategy searches, and again once its file is edited", function()
  local script = [[
    package.path = "mine/?.lua;" .. package.path
    local result = require("support.tuning").run({ NAP = { 20, 0 } }, { strategy = require "one" })
    print(result.outcome .. " " .. result.winner.name)]]
  box:write("mine/one.lua", STRATEGY:format(1))
  assert.equal("tuned double NAP=20", box:run(script))
  assert.equal("recalled double NAP=20", box:run(script))
  box:write("mine/one.lua", STRATEGY:format(2))
  assert.equal("tuned double NAP=0", box:run(script))
end)

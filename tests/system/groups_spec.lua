-- The mechanism of groups, through a backend whose "compiler" turns text into capitals.
local disk = require "support.disk"
local jobs = require "support.jobs"
local kiln = require "kiln"
local probe = require "support.probe"
local together = require "support.together"

local box = jobs.sandbox(before_each, after_each)

-- The unit blames a member whose text is "blamed", and fails without a word for "fatal".
local BACKEND = [=[
local UNIT = [[
  cat "$1" > header; mkdir parts
  for name in $(cat kiln-members); do
    case $(cat $name) in
      blamed) echo "$name is odd";;
      fatal) exit 1;;
      stuck) exec sleep 600;;
    esac
    tr a-z A-Z < $name > parts/$name
  done
  [ -z "$2" ] || echo "$2"]]
local MEMBER = [[
  case $(cat $1) in
    noisy) echo "a warning";;
    unlinkable) exit 1;;
    untidy) touch left "$HOME/left";;
  esac
  [ "$(cat $1)" = untidy ] || [ ! -e left -a ! -e "$HOME/left" ] || exit
  cat header parts/$1 > out]]
local ALONE = 'cat "$1" > out; tr a-z A-Z < text >> out; [ -z "$2" ] || echo "$2"'

return {
  name = "capitals",
  options = {
    text = { type = "string" },
    header = { type = "path", default = "header" },
    remark = { type = "string", default = "" },
  },
  plan = function(request)
    local function group(_, name)
      return {
        unit = {
          steps = { { "sh", "-c", UNIT, "sh", request.header, request.remark } },
          outputs = { "header", "parts" },
        },
        files = { [name] = request.text },
        text = name .. "\n",
        steps = { { "sh", "-c", MEMBER, "sh", name } },
      }
    end
    return {
      files = { text = request.text },
      steps = { { "sh", "-c", ALONE, "sh", request.header, request.remark } },
      outputs = { "out" },
      group = group,
    }
  end,
}]=]

kiln.backend(assert(loadstring(BACKEND))())

before_each(function()
  box:write("header", "1 ")
  box:setenv("KILN_JOBS", 1)
  probe.age()
end)

--- Submits requests while every slot is taken, so that they wait together however slow the host is.
local function submit_together(requests)
  return together(function()
    local futures = {}
    for i, request in ipairs(requests) do
      futures[i] =
        kiln.submit("capitals", type(request) == "string" and { text = request } or request)
    end
    return futures
  end)
end

--- Gives each result as its output and the size of its group, or as its error's first line.
local function results(requests)
  local list = {}
  for i, future in ipairs(submit_together(requests)) do
    local artifact, failure = future:try()
    list[i] = artifact and ("%s/%d"):format(artifact:read(), artifact.group_size or 1)
      or failure.message:match "[^\n]*"
  end
  return list
end

describe("requests that wait together", function()
  it("share a unit, and each gets an ordinary entry", function()
    local before = kiln.stats().grouped
    assert.same({ "1 A/3", "1 B/3", "1 C/3" }, results { "a", "b", "c" })
    assert.equal(3, kiln.stats().grouped - before)
    assert.equal(3, #disk.list(box.cache .. "/v1/objects"))
    assert.equal("cached", kiln.build("capitals", { text = "b" }).outcome)
  end)

  it("depend on what their unit read", function()
    results { "a", "b" }
    box:write("header", "2 ")
    probe.age()
    assert.same({ "2 A/2", "2 B/2" }, results { "a", "b" })
  end)

  it("share one only if their units are equal, whatever their names", function()
    box:write("other", "2 ")
    probe.age()
    local requests = {
      { text = "a", name = "first" },
      { text = "b", header = "other" },
      { text = "c", name = "second" },
      { text = "d", header = "other" },
      { text = "e", remark = "lonely" },
    }
    assert.same({ "1 A/2", "2 B/2", "1 C/2", "2 D/2", "1 E/1" }, results(requests))
  end)

  it("are divided evenly among the slots", function()
    box:setenv("KILN_JOBS", 2)
    local expected = { "1 A/3", "1 B/3", "1 C/3", "1 D/3", "1 E/3", "1 F/3" }
    assert.same(expected, results { "a", "b", "c", "d", "e", "f" })
  end)

  it("do not see each other's scratch files", function()
    assert.same({ "1 UNTIDY/2", "1 B/2" }, results { "untidy", "b" })
  end)

  it("build a repeated key once", function()
    local before = kiln.stats().compiles
    assert.same({ "1 A/2", "1 A/1", "1 B/2", "1 B/1" }, results { "a", "a", "b", "b" })
    assert.equal(2, kiln.stats().compiles - before)
  end)

  it("each begin their log with the unit's", function()
    local requests =
      { { text = "a", remark = "old header" }, { text = "b", remark = "old header" } }
    for _, artifact in ipairs(kiln.wait(submit_together(requests))) do
      assert.same({ 2, "old header\n" }, { artifact.group_size, artifact.log })
    end
  end)

  it("are built alone where steps are not traced", function()
    box:setenv("KILN_WATCH", "0")
    assert.same({ "1 A/1", "1 B/1" }, results { "a", "b" })
  end)
end)

describe("a member is built alone", function()
  it("if the unit's log names it, and the rest still share", function()
    assert.same({ "1 A/2", "1 BLAMED/1", "1 C/2" }, results { "a", "blamed", "c" })
  end)

  it("if its own steps fail or print anything", function()
    local expected = { "1 A/3", "1 NOISY/1", "1 UNLINKABLE/1" }
    assert.same(expected, results { "a", "noisy", "unlinkable" })
  end)

  it("with all the others if the unit fails and names nobody", function()
    assert.same({ "1 A/1", "1 FATAL/1", "1 C/1" }, results { "a", "fatal", "c" })
  end)

  it("with all the others if the unit runs out of time", function()
    local requests = { { text = "a", timeout = 3 }, { text = "stuck", timeout = 3 } }
    assert.same({ "1 A/1", "1 STUCK/1" }, results(requests))
  end)
end)

describe("cancelling", function()
  it("one member leaves the others their results", function()
    local futures = submit_together { "a", "b", "c" }
    futures[2]:cancel()
    assert.equal("1 A", futures[1]:wait():read())
    assert.equal("1 C", futures[3]:wait():read())
  end)

  it("a member that never ends lets the others share a new unit", function()
    local futures = submit_together { "a", "stuck", "c" }
    assert.equal("timeout", select(2, futures[1]:try(0.5)).kind)
    futures[2]:cancel()
    local artifact = futures[1]:wait(60)
    assert.same({ "1 A", 2 }, { artifact:read(), artifact.group_size })
  end)

  it("every member frees the slot", function()
    local futures = submit_together { "a", "stuck" }
    assert.equal("timeout", select(2, futures[1]:try(0.5)).kind)
    futures[1]:cancel()
    futures[2]:cancel()
    assert.equal("1 Z", kiln.submit("capitals", { text = "z" }):wait(60):read())
  end)
end)

it("processes with the same batch build each key once", function()
  box:setenv("KILN_JOBS", 2)
  box:write("backends/capitals.lua", BACKEND)
  local script = [[
    local futures = {}
    for i = 1, 30 do futures[i] = kiln.submit("capitals", { text = "k" .. i }) end
    for i, artifact in ipairs(kiln.wait(futures)) do assert(artifact:read() == "1 K" .. i) end
    print(kiln.stats().compiles)]]
  local hosts = {}
  for i = 1, 4 do
    hosts[i] = box:host(script, { env = { KILN_PLUGIN_PATH = box:path "backends" } })
  end
  local compiles = 0
  for _, host in ipairs(hosts) do
    compiles = compiles + tonumber(host:output())
  end
  assert.equal(30, compiles)
end)

it("a group with a misspelt field is its backend's mistake", function()
  kiln.backend {
    name = "misspelt_group",
    plan = function()
      local function group()
        return { units = {}, steps = {} }
      end
      return { steps = { { "true" } }, outputs = {}, group = group }
    end,
  }
  local failure = box.failure(kiln.build, "misspelt_group", {})
  assert.equal("plugin", failure.kind)
  assert.matches("did you mean 'unit'", failure.message)
end)

-- examples/embed/query.c
local disk = require "support.disk"
local hosts = require "support.hosts"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local SOURCE = disk.root .. "/examples/embed/query.c"
local FILTERS =
  { "price > 900 and (count < 3 or region = 7)", "count<=0 or price>=999 and region!=-1" }

--- What it should print for those, from the same table.
local function expected(how)
  local first, second = 0, 0
  for i = 0, 2 ^ 18 - 1 do
    local price, count, region = i * 37 % 1000, i % 11, math.floor(i / 7) % 10
    first = first + (price > 900 and (count < 3 or region == 7) and 1 or 0)
    second = second + ((count <= 0 or price >= 999) and 1 or 0)
  end
  return ("%d rows, %s\n%d rows, %s\n"):format(first, how, second, how)
end

describe("the query engine", function()
  it("changes to compiled filters with no race, and gets the same answers", function()
    hosts.build("query", disk.tree .. "/threads", SOURCE, "-fsanitize=thread")
    local ended = box:spawn({ "setarch", "-R", "./query", unpack(FILTERS) }):wait()
    assert.same({ 0, expected "compiled", "" }, { ended.status, ended.stdout, ended.stderr })
  end)

  it("goes on interpreting what cannot be compiled", function()
    local argv = { hosts.build("./query", disk.tree, SOURCE), unpack(FILTERS) }
    local output = process.run(argv, { env = { KILN_COMPILE = "never" } })
    assert.equal(expected "interpreted", output .. "\n")
  end)

  it("refuses all that is not a filter", function()
    hosts.build("query", disk.tree, SOURCE)
    local long = ("count = 1 or "):rep(99) .. "count = 1"
    for _, text in ipairs { "", "price > 1; abort()", "price > 9999999999", ("("):rep(1e5), long } do
      local ended = box:spawn({ "./query", text }):wait()
      assert.same({ 2, "query: cannot read" }, { ended.status, ended.stderr:sub(1, 18) })
    end
  end)
end)

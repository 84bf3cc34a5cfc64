-- Tests that a bundle serves no old code where the edited file is at hand, and serves elsewhere.
local bundles = require "support.bundles"
local disk = require "support.disk"
local posix = require "support.posix"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local REPORT = [[
  local ok, result = pcall(function() %s end)
  print(ok and result or result.kind .. ": " .. result.message) ]]

local function kernel(fields)
  return ('return kiln.load("c", { functions = { f = "int (void)" }, %s }).f()'):format(fields)
end

local function command(steps, fields)
  local format = 'return kiln.build("command", { steps = { %s }, outputs = { "out" }, %s }):read()'
  return format:format(steps, fields or "")
end

local HEADER =
  kernel [[source = "#include <v.h>\nint f(void) { return V; }", include_dirs = { "inc" }]]

--- What the body of a function gives with nothing but the bundle, in a folder that exists.
local function serve_only(body, folder)
  local script = box:write("sealed.lua", 'kiln = require "kiln" ' .. REPORT:format(body))
  local env = { KILN_BUNDLE = box:path "app.tar", KILN_COMPILE = "never", PATH = "" }
  env.KILN_CACHE_DIR = box:path "empty"
  local ran = box:spawn(
    { disk.kiln, "run", script },
    { cwd = box:path(folder or "build"), env = env }
  )
  local printed = ran:output()
  assert.equal("", ran.stderr)
  return printed
end

local function record(body)
  return bundles.record(box, REPORT:format(body)):output()
end

local function assert_miss(printed, name)
  assert(printed:find "^miss: " and printed:find(name, 1, true), printed)
end

--- Records a body, which is then served until the edit, and again once the folder has gone.
local function check(body, name, edit, folder)
  local recorded = record(body)
  assert.equal(recorded, serve_only(body, folder))
  edit()
  assert_miss(serve_only(body, folder), name)
  disk.remove(box:path "build")
  disk.make_folder(box:path "build")
  assert.equal(recorded, serve_only(body, folder))
end

local function writing(name, text)
  return function()
    box:write(name, text)
  end
end

before_each(function()
  box:write("build/inc/v.h", "#define V 1\n")
  disk.make_folder(box:path "elsewhere")
end)

describe("with compile = never, a miss names", function()
  local edit_header = writing("build/inc/v.h", "#define V 2\n")

  it("an edited header", function()
    check(HEADER, "inc/v.h", edit_header)
  end)

  for name, value in pairs { KILN_CACHE = "false", KILN_WATCH = "false" } do
    it(("an edited header of what was recorded with %s=%s"):format(name, value), function()
      box:setenv(name, value)
      check(HEADER, "inc/v.h", edit_header)
    end)
  end

  it("an edited header of a result that the cache would not keep", function()
    box:write("build/inc/v.h", "#define V sizeof __TIME__\n")
    check(HEADER, "inc/v.h", edit_header)
  end)

  it("a header that is edited while the process runs", function()
    box:write("build/inc/v.h", "#define V 1\n" .. (" "):rep(100))
    record(HEADER)
    process.sleep(0.1) -- It then has a stamp.
    local edit = 'local file = io.open("inc/v.h", "r+") file:write "#define V 2" file:close()'
    assert_miss(
      serve_only(("assert((function() %s end)() == 1) %s %s"):format(HEADER, edit, HEADER)),
      "v.h"
    )
  end)

  it("a new header that shadows another, in a folder that was there or not", function()
    local body = HEADER:gsub('"inc"', '"first", "inc"')
    record(body)
    box:write("build/first/v.h", "#define V 2\n")
    assert_miss(serve_only(body), "first/v.h")
    os.remove "build/first/v.h"
    assert.equal("1", serve_only(body))
    check(body, "first/v.h", writing("build/first/v.h", "#define V 2\n"))
  end)

  it("a new header beside a file, which its quoted include now finds first", function()
    box:write("build/src/k.c", '#include "v.h"\nint f(void) { return V; }')
    local body = kernel 'file = "src/k.c", include_dirs = { "inc" }'
    record(body)
    assert.equal("1", serve_only(body))
    box:write("build/src/v.h", "#define V 2\n")
    assert_miss(serve_only(body), "src/v.h")
  end)

  it("a header behind a link that now leads to another folder", function()
    box:write("build/other/v.h", "#define V 2\n")
    posix.unistd.link("inc", "build/current", true)
    check(HEADER:gsub('"inc"', '"current"'), "current/v.h", function()
      os.remove "build/current"
      posix.unistd.link("other", "build/current", true)
    end)
  end)

  for _, option in ipairs { 'include_dirs = { "%s" }', 'flags = { "-I%s" }' } do
    it("a header that is reached by its full path from another folder: " .. option, function()
      local body = HEADER:gsub("include_dirs = %b{}", option:format(box:path "build/inc"))
      check(body, "inc/v.h", edit_header, "elsewhere")
    end)
  end

  it("the request's own file", function()
    box:write("build/k.c", "int f(void) { return 1; }")
    record(kernel 'file = "k.c"')
    box:write("build/k.c", "int f(void) { return 2; }")
    assert_miss(serve_only(kernel 'file = "k.c"'), "build/k.c")
  end)

  for _, option in ipairs { "objects", "libs" } do
    it("a rebuilt file among the " .. option, function()
      local name = option == "libs" and "libg.a" or "g.o"
      local function compile(value)
        box:write("g.c", ("int g(void) { return %d; }"):format(value))
        process.run { "gcc", "-c", "-fPIC", "g.c", "-o", "build/g.o" }
        process.run { "ar", "rcsD", "build/libg.a", "build/g.o" }
      end
      compile(1)
      local fields = 'source = "int g(void); int f(void) { return g(); }", %s = { "./%s" }'
      check(kernel(fields:format(option, name)), name, function()
        compile(2)
      end)
    end)
  end

  it("a large input whose end has changed", function()
    local path, start = box:path "build/data", ("x"):rep(3e6)
    box:write("build/data", start .. "1")
    local body = command(('{ "tail", "-c1", %q, stdout = "out" }'):format(path))
    check(body, "build/data", writing("build/data", start .. "2"))
  end)

  it("a new file in a folder that the request names, and a step lists", function()
    local body = command(('{ "ls", %q, stdout = "out" }'):format(box:path "build/inc"))
    check(body, "inc/new.h", writing("build/inc/new.h", ""))
  end)

  it("a Python module, whatever has become of its bytecode and its neighbours", function()
    box:write("build/helper.py", "V = 1")
    local script = box:write("build/make.py", "import helper; print(helper.V)")
    process.run { "/usr/bin/python3", "-m", "compileall", "build/helper.py" }
    local body = command(('{ "/usr/bin/python3", %q, stdout = "out" }'):format(script))
    record(body)
    disk.write(disk.list(box:path "build/__pycache__")[1], "another install's")
    box:write("build/notes", "")
    assert.equal("1\n", serve_only(body))
    box:write("build/helper.py", "V = 2")
    assert_miss(serve_only(body), "helper.py")
  end)

  it("a file that a plan read for another request", function()
    box:write("build/k.c", "int f(void) { return 1; }")
    local body = [[return kiln.build("package", { name = "demo",
      kernels = { f = { backend = "c", file = "k.c", functions = { f = "int ()" } } } }).digest]]
    check(body, "build/k.c", writing("build/k.c", "int f(void) { return 2; }"))
  end)

  it("a header behind a memo", function()
    local body = ('return (kiln.memo("m", function() %s end))'):format(HEADER)
    check(body, "inc/v.h", edit_header)
  end)

  it("a header behind a winner", function()
    local body = [[local tuning = require "support.tuning"
      local kernel = tuning.kernel { header = "#include <unistd.h>\n#include <v.h>", include_dirs = { "inc" } }
      return kiln.tune(tuning.spec({}, { candidates = { { kernel = kernel, grid = 1 } } })).winner.name]]
    box:setenv("KILN_TUNE", "auto")
    check(body, "inc/v.h", function()
      edit_header()
      box:setenv("KILN_TUNE", "never")
    end)
  end)

  it("a mended header, in place of the cached failure that it caused", function()
    box:write("build/inc/v.h", "#error broken\n")
    assert.matches("^compile: .*broken", record(HEADER))
    assert.matches("^compile: .*broken.*replayed from the bundle", serve_only(HEADER))
    edit_header()
    assert_miss(serve_only(HEADER), "inc/v.h")
  end)

  it("a backend's file, if the backend in it has changed", function()
    local text = [[kiln.backend { name = "word", plan = function()
      return { files = { out = "first" }, steps = {}, outputs = { "out" } } end }]]
    local body = 'dofile "word.lua" return kiln.build("word", {}):read()'
    box:write("build/word.lua", text)
    record(body)
    box:write("build/word.lua", "local other = 1\n" .. text)
    assert.equal("first", serve_only(body))
    box:write("build/word.lua", (text:gsub("first", "second")))
    assert_miss(serve_only(body), "word.lua")
  end)
end)

it("with compile = never, the cache still serves what the bundle is passed over for", function()
  record(HEADER)
  box:write("build/inc/v.h", "#define V 2\n")
  assert.equal("2", bundles.develop(box, REPORT:format(HEADER)):output())
  box:setenv("KILN_COMPILE", "never")
  assert.equal("2", bundles.develop(box, REPORT:format(HEADER)):output())
end)

it("a failure that the cache would not keep is not bundled", function()
  local body = command '{ "sh", "-c", "echo passing >kiln-not-kept; exit 1" }'
  record(("kiln.build('lua', { source = 'return 1' }) %s"):format(body))
  assert_miss(serve_only(body), "it has no command request")
end)

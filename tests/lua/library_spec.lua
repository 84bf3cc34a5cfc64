-- Tests loading shared libraries, calling their functions, and closing them.
local ffi = require "ffi"
local kiln = require "kiln"
local seeds = require "support.seeds"

local box = require "support.sandbox"(before_each, after_each)

local HOT = 2000 -- far more than LuaJIT needs to compile a loop

local function load(source, functions, request)
  request = request or {}
  request.source, request.functions = source, functions
  return kiln.load("cpp", request)
end

local function is_mapped(path)
  return require("support.disk").read("/proc/self/maps"):find(path, 1, true) ~= nil
end

local ADD = 'extern "C" int add(int a, int b) { return a + b; }'

describe("a library", function()
  it("takes signatures as types, pointers or prototypes", function()
    for _, signature in ipairs { "int (int, int)", "int(*)(int,int)", "int add(int a, int b);" } do
      assert.equal(3, load(ADD, { add = signature }).add(1, 2))
    end
  end)

  it("rejects all use once closed, even in a compiled loop, and is unloaded", function()
    local artifact = kiln.build("cpp", { source = ADD, functions = { add = "int (int, int)" } })
    local library = artifact:load()
    local add, calls = library.add, 0
    local failure = box.failure(function()
      for i = 1, 2 * HOT do
        calls = add(calls, 1)
        if i == HOT then kiln.close(library) end
      end
    end)
    assert.equal(HOT, calls)
    assert.matches("add: its library has been closed", failure.message)
    assert.matches(
      "closed",
      box.failure(function()
        return library.add
      end).message
    )
    assert.is_false(is_mapped(artifact:path()))
    kiln.close(library)
    assert.equal(3, artifact:load().add(1, 2))
  end)

  it("is not closed from a callback that it is running", function()
    local source = 'extern "C" int call(int (*f)()) { return f() + 1; }'
    local library, failure = load(source, { call = "int (int (*)(void))" }), nil
    local result = library.call(function()
      failure = box.failure(kiln.close, library)
      return 1
    end)
    assert.equal(2, result)
    assert.matches("from a callback that it is running", failure.message)
    kiln.close(library)
  end)

  it("is not closed by closing another load of it", function()
    local first, second =
      load(ADD, { add = "int (int, int)" }), load(ADD, { add = "int (int, int)" })
    kiln.close(first)
    assert.equal(3, second.add(1, 2))
  end)

  it("stays loaded for a function that outlives it, and no longer", function()
    local path = kiln.build("cpp", { source = ADD }):path()
    local kept = { load(ADD, { add = "int (int, int)" }).add }
    collectgarbage()
    collectgarbage()
    assert.equal(3, kept[1](1, 2))
    kept[1] = nil
    require("support.process").eventually(function()
      collectgarbage()
      return not is_mapped(path)
    end, "it to be unloaded", 5)
  end)

  it("names what is missing, and what to do", function()
    local mangled = box.failure(load, "int add(int a) { return a; }", { add = "int (int)" })
    assert.same(
      { "load", [[the library has no function 'add': declare it extern "C"]] },
      { mangled.kind, mangled.message }
    )
    local uses_libc = '#include <cstdio>\nextern "C" void f() { puts(""); }'
    assert.matches("no function 'rand'", box.failure(load, uses_libc, { rand = "int ()" }).message)
    local library = load(ADD, { add = "int (int, int)" })
    assert.matches(
      "did you mean 'add'",
      box.failure(function()
        return library.adx
      end).message
    )
  end)

  it("rejects a bad signature at submit", function()
    for _, signature in ipairs { "int (int, banana)", "int", "int (int", "" } do
      local failure =
        box.failure(kiln.submit, "cpp", { source = ADD, functions = { add = signature } })
      assert.equal("usage", failure.kind)
      assert.matches("bad signature '" .. signature .. "' for add", failure.message, 1, true)
    end
  end)

  it("is not loaded past the limit, until another is closed", function()
    assert.equal(
      "limit\n2",
      box:run [[
      kiln.config.max_libraries = 2
      local function load(n)
        return kiln.load("c", { source = "int f(void) { return " .. n .. "; }", functions = { f = "int (void)" } })
      end
      local first, second = load(0), load(1)
      print(select(2, pcall(load, 2)).kind)
      kiln.close(first)
      print(load(2).f() * second.f())
    ]]
    )
  end)

  it("is rejected if the host would shadow a function of its own library", function()
    for _, name in ipairs { "step", "lua_gettop" } do
      local own = kiln.build("c", { source = ("int %s(int n) { return n + 1; }"):format(name) })
      local source = ("int %s(int); int f(void) { return %s(41); }"):format(name, name)
      local failure = box.failure(kiln.load, "c", { source = source, libs = { own } })
      assert.matches("'" .. name .. "' in .* is hidden by one in .*: rename it", failure.message)
    end
  end)

  it("may keep a Lua function, and first call it from a hot loop", function()
    local script = [[
      local library = kiln.load("c", {
        source = "static int (*kept)(void); void keep(int (*f)(void)) { kept = f; }"
          .. "int tick(int n) { return n == 5000 ? kept() : 0; }",
        functions = { keep = "void (int (*)(void))", tick = "int (int)" },
      })
      library.keep(function() return 7 end)
      local sum = 0
      for n = 1, 10000 do sum = sum + library.tick(n) end
      print(sum)]]
    assert.equal("7", box:run(script))
  end)

  it("passes on what a function that it is handed throws, or raises", function()
    local thrower = load('extern "C" int check(int n) { if (n == 1500) throw 1; return n; }')
    local source = "int apply(int (*f)(int), int n) { return f(n) + 1; }"
    local apply =
      kiln.load("c", { source = source, functions = { apply = "int (int (*)(int), int)" } }).apply
    local check = ffi.cast("int (*)(int)", kiln.address(thrower, "check"))
    assert.equal(
      "exception",
      box.failure(function()
        for n = 1, HOT do
          apply(check, n)
        end
      end).kind
    )
    assert.equal(
      "mine",
      box.failure(apply, function()
        error("mine", 0)
      end, 1)
    )
    kiln.close(thrower)
  end)

  it("with a hidden C++ runtime has its exceptions caught too", function()
    assert.equal(
      "exception",
      box:run [[
      local check = kiln.load("cpp", {
        source = 'extern "C" int check(int n) { if (n == 1500) throw 1; return n; }',
        flags = { "-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL" },
        functions = { check = "int (int)" },
      }).check
      print(select(2, pcall(function() for n = 1, 2000 do check(n) end end)).kind)
      io.flush()
      require("posix.unistd")._exit(0) -- That runtime never frees its emergency pool.]]
    )
  end)

  it("leaves the floating-point mode as it was", function()
    load(ADD, nil, { flags = { "-ffast-math" } })
    local smallest = ffi.new("double[1]", 2 ^ -1022)
    assert.is_true(smallest[0] / 2 * 2 == smallest[0])
  end)
end)

for _, compiler in ipairs { "g++", "clang++" } do
  describe("code loaded from " .. compiler, function()
    it("shares no static with another kernel", function()
      local source = [[
        inline int total;
        inline int &counter() { static int count; return count; }
        template <class T> struct Tally { static inline int count; };
        extern "C" int bump() { return ++counter() + ++total + ++Tally<int>::count; } // ]]
      -- These differ only in a comment, so their libraries are the same bytes.
      local first = load(source .. 1, { bump = "int ()" }, { compiler = compiler })
      local second = load(source .. 2, { bump = "int ()" }, { compiler = compiler })
      assert.same({ 3, 6, 3 }, { first.bump(), first.bump(), second.bump() })
    end)

    it("calls its own function, where the host has one of that name", function()
      local source = [[
        extern "C" __attribute__((noinline)) int rand() noexcept { static volatile int n = -7; return n; }
        extern "C" int draw() { return rand(); }]]
      assert.equal(-7, load(source, { draw = "int ()" }, { compiler = compiler }).draw())
    end)

    it("does not borrow from the host a function that it only declared", function()
      local source =
        'extern "C" int lua_gettop(void *); extern "C" int f() { return lua_gettop(0); }'
      assert.matches(
        "undefined reference to `lua_gettop'",
        box.failure(load, source, nil, { compiler = compiler }).log
      )
    end)

    it("turns an exception into an error, in a hot loop too", function()
      local source = [[
        #include <stdexcept>
        extern "C" int check(int n) { if (n % 500 == 0) throw std::runtime_error("round"); return n; }
        extern "C" void odd() { throw 1; }]]
      local library = load(
        source,
        { check = "int (int)", odd = "void ()" },
        { compiler = compiler }
      )
      local sum, caught = 0, {}
      for first = 1, HOT, 500 do
        caught[#caught + 1] = tostring(box.failure(function()
          for n = first, first + 500 do
            sum = sum + library.check(n)
          end
        end))
      end
      assert.equal(HOT * (HOT + 1) / 2 - 5000, sum)
      assert.same({ 4, "check threw a C++ exception: round" }, { #caught, caught[4] })
      assert.equal("exception", box.failure(library.odd).kind)
    end)
  end)
end

describe("a function that may throw", function()
  ffi.cdef "typedef struct { double x; int n; } library_spec_pair;"
  local TYPES = { "int8_t", "float", "int64_t", "double", "unsigned short", "const int *", "bool" }

  --- Weighs each argument differently, so that a misplaced argument changes the result.
  local function weighing(index, count, pick)
    local parameters, terms, arguments, expected = {}, { "0" }, {}, 0
    for i = 1, count do
      local kind = TYPES[pick(#TYPES)]
      local value = kind == "bool" and 1 or pick(100)
      parameters[i] = kind .. " p" .. i
      terms[i + 1] = ("%d * %sp%d"):format(i, kind:find "%*" and "*" or "", i)
      arguments[i], expected =
        kind:find "%*" and ffi.new("int[1]", value) or value, expected + i * value
    end
    local signature = ("%s f%d(%s)"):format(
      TYPES[2 + index % 3],
      index,
      table.concat(parameters, ", ")
    )
    local body = 'extern "C" %s { if (failing) throw 1; return %s; }\n'
    return { signature, body:format(signature, table.concat(terms, " + ")), arguments, expected }
  end

  it("gets every argument, of whatever number and type", function()
    seeds.start(7)
    local source = '#include <cstdint>\nint failing; extern "C" void fail() { failing = 1; }\n'
    local cases, functions = {}, { fail = "void (void)" }
    for i = 1, 39 do
      cases[i] = weighing(i, i - 1, math.random)
      source, functions["f" .. i] = source .. cases[i][2], cases[i][1]
    end
    local library = load(source, functions)
    for i, case in ipairs(cases) do
      assert.equal(case[4], tonumber(library["f" .. i](unpack(case[3]))), case[1])
    end
    library.fail()
    for i, case in ipairs(cases) do
      assert.equal("exception", box.failure(library["f" .. i], unpack(case[3])).kind, case[1])
    end
  end)

  it("may take and return structures, or be variadic", function()
    local library = load(
      [[
      struct pair { double x; int n; };
      extern "C" pair next(pair p) { if (p.n < 0) throw 1; return {p.x * 2, p.n + 1}; }
      extern "C" int first(int n, ...) { if (n == 1500) throw 1; return n; }]],
      { next = "library_spec_pair (library_spec_pair)", first = "int (int, ...)" }
    )
    local result = library.next { 1.5, 1 }
    assert.same({ 3, 2 }, { result.x, result.n })
    assert.equal("exception", box.failure(library.next, { 0, -1 }).kind)
    local failure = box.failure(function()
      for n = 1, HOT do
        library.first(n, 0.5)
      end
    end)
    assert.equal("exception", failure.kind)
  end)
end)

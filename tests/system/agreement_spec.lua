-- Seeded random kernels give the same value and the same warnings by a shortcut, by their plain
-- steps, in a group and from the bare compiler, whatever their flags, folders, comments and pragmas.
local artifacts = require "kiln.engine.artifacts"
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local seeds = require "support.seeds"
local together = require "support.together"

local box = require "support.sandbox"(before_each, after_each)

local ROUNDS = 24
local FOLDERS =
  { "plain", "with space", "my.solver", "lib.so", "a,b", "k=v", "x.a", "native", "it's" }
local COMMENTS = {
  "",
  "// This includes the library: new, throw, static.\n",
  '/* #include "config.h"\n#include <absent.h> "kernel.c" */\n',
  "// #pragma pack(1) isn't here\n",
}
-- Each "%s" is a folder, and each list says that it holds headers.
local SEARCHES = {
  { "-I", "%s" },
  { "-I%s" },
  { "-isystem", "%s" },
  { "--include-directory=%s" },
  { "-Xpreprocessor", "-I", "-Xpreprocessor", "%s" },
}
local FLAGS = {
  { "-D", "EXTRA=3" },
  { '-DEXTRA=sizeof "-lm /a.so -x -g"' },
  { "-UEXTRA" },
  { "-O0" },
  { "-g" },
  { "-Wall" },
  { "-Wall", "-Werror" },
  { "-std=c11" },
  { "-funsigned-char" },
  { "-fshort-enums" },
  { "-l", "m" },
  { "-L", "%s" },
  { "-Xlinker", "-x" },
  { "-Wl,-Bstatic", "-Wl,-Bdynamic" },
  { "-z", "now" },
  { "-nostdlib" },
  { "-fpack-struct=2" },
}
local HARMLESS_PRAGMAS = {
  "",
  "#pragma once\n",
  "#pragma pack(push, 1)\n#pragma pack(pop)\n",
  '#pragma push_macro("X")\n#undef X\n#pragma pop_macro("X")\n',
  "#if 0\n#pragma pack(2)\n#pragma other\n#endif\n",
  '#pragma GCC diagnostic push\n#pragma GCC diagnostic ignored "-Wshadow"\n#pragma GCC diagnostic pop\n',
  "enum { FIRST = __COUNTER__ };\n",
}
local LASTING_PRAGMAS = {
  "#pragma pack(1)\n",
  '_Pragma("pack(push, 2)")\n',
  '#pragma push_macro("X")\n#undef X\n#define X 2\n',
  '_Pragma("push_macro(\\"X\\")")\n#undef X\n#define X 3\n',
  '#pragma GCC diagnostic ignored "-Wunused-variable"\n',
  '#pragma GCC diagnostic error "-Wunused-variable"\n',
  "#pragma GCC poison spare\n",
}
local OWN_INCLUDES =
  { "", "", '#include "config.h"\n', '#define OWN_H "config.h"\n#include OWN_H\n' }
local BODY = [[
#pragma push_macro("X")
#pragma pop_macro("X")
%s
#ifndef EXTRA
#define EXTRA 0
#endif
#ifndef OWN
#define OWN 0
#endif
struct s { char c; int i; };
enum small { SMALL };
int f(void) {
  %s
  int parts[] = { LIB, OWN, X, EXTRA, sizeof(struct s), sizeof(enum small), (char)-1 < 0, __COUNTER__, __LINE__ };
  unsigned sum = 0;
  for (unsigned i = 0; i < sizeof parts / sizeof *parts; i++) sum = sum * 31 + parts[i];
  return sum %% 1000003;
}
]]

local function pick(list)
  return list[math.random(#list)]
end

local function add_words(flags, words, folder)
  for _, word in ipairs(words) do
    flags[#flags + 1] = word:gsub("%%s", folder)
  end
end

--- Writes a library's headers, and an older copy that is found if their folder is lost.
local function write_headers(folder, pragmas)
  box:write(folder .. "/lib/lib.h", '#include "config.h"\n#define X 1\n' .. pragmas)
  box:write(folder .. "/config.h", "#define LIB 1\n")
  box:write("older/lib/lib.h", "#define LIB 2\n#define X 1\n")
  box:write(folder .. "/src/config.h", "#define OWN 5\n")
end

local function new_round(number)
  local folder, flags = number .. "/" .. pick(FOLDERS), {}
  local lasting = math.random(3) == 1 and pick(LASTING_PRAGMAS) or ""
  write_headers(folder, pick(HARMLESS_PRAGMAS) .. pick(COMMENTS) .. lasting)
  add_words(flags, pick(SEARCHES), folder)
  for _ = 1, math.random(0, 3) do
    add_words(flags, pick(FLAGS), folder)
  end
  local start = pick(COMMENTS)
    .. "#include <lib/lib.h>\n"
    .. pick(COMMENTS)
    .. "#include <stddef.h>\n"
  local pop = lasting:find "push_macro" and '#pragma pop_macro("X")' or ""
  local text = start .. pick(OWN_INCLUDES) .. BODY:format(pop, pick { "", "", "int spare;" })
  return { file = box:write(folder .. "/src/k.c", text), flags = flags }
end

--- What a library gives, and the warnings that were printed as it was built.
local function result(path, log)
  if not path then return "refused" end
  local parts = { kiln.library(path, { f = "int (void)" }).f() }
  for warning in log:gmatch "%d+:%d+: warning: [^\n]*" do
    parts[#parts + 1] = warning
  end
  return table.concat(parts, "\n")
end

local function by_bare_compiler(compiler, round)
  local library = round.file .. ".so"
  local argv = { "env", "LC_ALL=C", compiler, "-O3", "-fPIC", "-shared", round.file, "-o", library }
  local ran = process.start(table.move(round.flags, 1, #round.flags, #argv + 1, argv)):wait()
  return result(ran.status == 0 and library, ran.stderr)
end

--- Tells whether a kernel was built by its driver's commands. Only those steps run readelf.
local function went_without_driver(artifact)
  local source = artifacts.origin(artifact).source
  return source.store:dependencies(source.record):find("readelf", 1, true) ~= nil
end

--- The launcher prints its command, which shows whether a precompiled header was used.
local function by_kiln(request)
  local artifact = kiln.submit("c", request):try()
  local log = artifact and artifact.log or ""
  return result(artifact and artifact:path(), log), log:find "%-include kiln%-prefix%.h" ~= nil
end

for seed, compiler in ipairs { "gcc", "clang" } do
  it("shortcuts, plain steps and " .. compiler .. " agree", function()
    seeds.start(seed)
    box:setenv("C_INCLUDE_PATH", box:path "older")
    local shortcuts = 0
    for number = 1, ROUNDS do
      local round = new_round(number)
      local expected = by_bare_compiler(compiler, round)
      local about = ("round %d, with %s"):format(number, table.concat(round.flags, " "))
      round.compiler = { "sh", "-c", 'echo "$*" >&2; exec "$@"', "-", compiler }
      -- No shortcut is taken for what is not to be kept.
      assert.same(
        { expected, false },
        { kiln.config.patch({ cache = false }, by_kiln, round) },
        about
      )
      kiln.warm("c", round):wait()
      local quick, is_shortcut = by_kiln(round)
      assert.equal(expected, quick, about)
      shortcuts = shortcuts + (is_shortcut and 1 or 0)
    end
    assert.is_true(shortcuts >= ROUNDS / 4, shortcuts .. " shortcuts")
    assert.is_true(shortcuts < ROUNDS, "none was declined")
  end)

  it(compiler .. " and the commands that it would run agree", function()
    seeds.start(seed)
    box:setenv("C_INCLUDE_PATH", box:path "older")
    local direct = 0
    for number = 1, ROUNDS / 2 do
      local round = new_round(number)
      -- A source that does not begin with an include has no header to precompile.
      disk.write(round.file, "int leading;\n" .. disk.read(round.file))
      local expected = by_bare_compiler(compiler, round)
      round.compiler = compiler
      kiln.warm("c", round):wait()
      local artifact = kiln.submit("c", round):try()
      local about = ("round %d, with %s"):format(number, table.concat(round.flags, " "))
      assert.equal(expected, result(artifact and artifact:path(), artifact and artifact.log), about)
      direct = direct + (artifact and went_without_driver(artifact) and 1 or 0)
    end
    assert.is_true(direct >= ROUNDS / 8, direct .. " went without the driver")
    assert.is_true(direct < ROUNDS / 2, "none was declined")
  end)
end

local BATCHES = 3
local BATCH_SIZE = 8
local GROUP_FLAGS = { {}, { "-Wall" }, { "-O0", "-g" }, { "-Wall", "-Wextra", "-funsigned-char" } }
local GROUP_HEADER = [[
#define X 1
#define NEXT __COUNTER__
static inline int shared(int x) { static int calls; return x + calls++; }
]]
-- A C++ source that has types of its own is grouped only if it includes standard headers alone.
local STANDARD_START = "#include <stdlib.h>\n" .. GROUP_HEADER:gsub("#define NEXT.-\n", "")
-- Each part of a kernel is one of these, with a random number for "@". The parts of different
-- kernels have the same names, and each defines the `PART` that its kernel adds up.
local HARMLESS_PARTS = {
  "static int state = @;\n#define PART state++\n",
  "struct s { char c[@]; int i; };\n#define PART sizeof(struct s)\n",
  "typedef struct { char c; long i[@]; } item;\n#define PART sizeof(item)\n",
  "enum { LOW = @, HIGH };\n#define PART HIGH\n",
  "static int helper(int x) { return x * @; }\n#define PART helper(N)\n",
  "#undef X\n#define X @\n#define PART X\n",
  "#ifndef LIMIT\n#define LIMIT @\n#endif\n#define PART LIMIT\n",
  "int table[] = { @, N };\n#define PART table[0] + table[1]\n",
  "static int call(void) { return shared(@); }\n#define PART call()\n",
  '// #pragma pack(1) isn\'t here\nstatic const char text[] = "/* @ }";\n#define PART text[3]\n',
  "#line @\nstatic int line(void) { return __LINE__; }\n#define PART line()\n",
}
local RISKY_PARTS = {
  "#pragma pack(1)\n#define PART @\n",
  '_Pragma("pack(2)")\n#define PART @\n',
  "#define PART __COUNTER__\n",
  "#define PART NEXT\n",
  "static int spare;\n#define PART @\n",
  "static const int never = @;\n#define PART 0\n",
  "static int shared(double x) { return x + @; }\n#define PART shared(1)\n",
  "#define PART sizeof __func__\n",
  "#define PART state + HIGH\n",
  "#pragma GCC poison helper\n#define PART @\n",
}

local function random_kernel(start, linkage)
  local pieces = { pick(COMMENTS), start }
  local calls = {}
  local is_used = {}
  for i = 1, 4 do
    local part = pick(math.random(12) == 1 and RISKY_PARTS or HARMLESS_PARTS)
    if not is_used[part] then
      local text = part:gsub("@", math.random(9))
      local format = "%sstatic int part%d(void) { return PART; }\n#undef PART\n"
      table.insert(pieces, format:format(text, i))
      table.insert(calls, ("  sum = sum * 31 + part%d();\n"):format(i))
    end
    is_used[part] = true
  end
  local format = "%s%sint f(void) {\n  int sum = X + N + __LINE__;\n%s  return sum;\n}\n"
  return format:format(table.concat(pieces), linkage, table.concat(calls))
end

for seed, pair in ipairs { "c gcc", "c clang", "cpp g++", "cpp clang++" } do
  local backend, compiler = pair:match "(%S+) (%S+)"
  it("groups and " .. compiler .. " agree", function()
    seeds.start(seed)
    box:setenv("KILN_JOBS", 1)
    box:write("include/lib.h", GROUP_HEADER)
    local grouped = 0
    for batch = 1, BATCHES do
      local flags = { "-Iinclude", unpack(GROUP_FLAGS[(seed + batch) % #GROUP_FLAGS + 1]) }
      local requests = {}
      for i = 1, BATCH_SIZE do
        local start = batch == 2 and STANDARD_START or "#include <lib.h>\n"
        local text = random_kernel(start, backend == "cpp" and 'extern "C" ' or "")
        requests[i] = { source = text, flags = flags, defines = { N = i }, compiler = compiler }
        requests[i].group = true
      end
      local futures = together(function()
        local started = {}
        for i, request in ipairs(requests) do
          started[i] = kiln.submit(backend, request)
        end
        return started
      end)
      for i, request in ipairs(requests) do
        local artifact = futures[i]:try()
        local file = box:write(("%d/%d.%s"):format(batch, i, backend), request.source)
        local round = { file = file, flags = { "-DN=" .. i, unpack(flags) } }
        local found = result(artifact and artifact:path(), artifact and artifact.log)
        assert.equal(by_bare_compiler(compiler, round), found, request.source)
        grouped = grouped + (artifact and artifact.group_size and 1 or 0)
      end
    end
    assert.is_true(grouped >= BATCHES * BATCH_SIZE / 4, grouped .. " grouped")
  end)
end

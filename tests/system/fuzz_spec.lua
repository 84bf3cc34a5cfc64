-- Builds each target in tests/fuzz/ with libFuzzer and the sanitizers, and runs it briefly.
local disk = require "support.disk"
local process = require "support.process"
local seeds = require "support.seeds"

local RUNS = os.getenv "KILN_TEST_FUZZ_RUNS" or 100000
local CLANG = [[clang -std=c11 -D_GNU_SOURCE -g -O1 -fno-sanitize-recover=all \
  -fsanitize=fuzzer,address,undefined -I"$0/core" -I"$0/core/include" ]]
-- xxHash is linked, as it is slow to compile with instrumentation.
local CORE = [[-c -D__clang_analyzer__ "$0"/core/{base,store,deps}/*.c \
  "$0"/core/runner/messages.c "$0"/tests/fuzz/fuzz.c]]
local TARGET = [["$1" *.o $(pkg-config --cflags --libs lmdb libxxhash) -o target]]

describe("the parser that is fuzzed by", function()
  local folder

  local function clang(arguments, ...)
    process.run({ "bash", "-c", CLANG .. arguments, disk.root, ... }, { cwd = folder })
  end

  setup(function()
    folder = disk.temporary_folder()
    clang(CORE)
  end)

  teardown(function()
    disk.remove(folder)
  end)

  for _, path in ipairs(disk.list(disk.root .. "/tests/fuzz")) do
    local name = path:match "([^/]*_target)%.c$"
    if name then
      it(name .. " takes any input", function()
        clang(TARGET, path)
        local corpus = disk.make_folder(folder .. "/" .. name)
        local env = { FUZZ_SEED = "seed", ASAN_OPTIONS = false, UBSAN_OPTIONS = false }
        local seed = "-seed=" .. seeds.of(1)
        local argv = { folder .. "/target", seed, "-runs=" .. RUNS, "-timeout=60", "." }
        local run = process.start(argv, { cwd = corpus, env = env }):wait(600)
        assert(run.status == 0, run.stderr)
        assert.is_true(#disk.list(corpus) > 5, "it found nothing new to try")
      end)
    end
  end
end)

-- A hit of kiln-cc leaves what the bare command would, whatever the folder held when the result was
-- stored, and whatever it holds now.
local cc = require "support.cc"
local disk = require "support.disk"
local process = require "support.process"
local seeds = require "support.seeds"

local box = require "support.sandbox"(before_each, after_each)

--- Runs a script in a fresh folder that `set_up` has filled, and describes all that came of it.
local function observe(set_up, script, launcher)
  local both = [[rm -rf work; mkdir work; cd work; sh -c "$1" 2>/dev/null; exec $3 sh -c "$2"]]
  local ended = box:spawn({ "sh", "-c", both, "sh", set_up, script, launcher }):wait()
  return { ended.status, ended.stdout, ended.stderr, cc.tree(box:path "work") }
end

--- Compares kiln-cc with the bare script in each state, in order, with one cache.
local function compare(script, states)
  local story = script
  for _, state in ipairs(states) do
    story = story .. "\n  after: " .. state
    assert.same(observe(state, script, ""), observe(state, script, cc.program), story)
  end
end

describe("kiln-cc leaves what the bare command does, if that", function()
  local CASES = {
    { "renames a draft", "echo new >draft; mv draft out", "", "echo old >draft", "mkdir draft" },
    { "renames a file that it overwrote", "echo x >a; mv a b", "echo >a; chmod 600 a", "" },
    { "overwrites and removes", "echo x >a; rm a", "echo >a", "echo >b; ln b a", "ln -s b a" },
    { "appends nothing to a log", "true 2>>log", "echo old >log", "" },
    { "makes a folder that is wider than the umask", "mkdir -m 777 d", "", "", "chmod g+s ." },
    { "sets a mode's special bits", "mkdir d; echo >f; chmod +t d; chmod u+s f", "", "" },
    { "copies a file with its mode", "cp a b", "echo >a", "echo >a; chmod 600 a" },
  }
  for _, each in ipairs(CASES) do
    it(each[1], function()
      compare(each[2], { unpack(each, 3) })
    end)
  end
end)

for _, place in ipairs { "another folder", "the temporary folder" } do
  it("a link that fails removes an old program from " .. place, function()
    box:write("a.c", "int f(void); int main(void) { return f(); }")
    process.run { "gcc", "-c", "a.c" }
    box:setenv("TMPDIR", disk.make_folder(box:path "tmp"))
    local output = place == "another folder" and "main" or "tmp/main"
    for _, exists in ipairs { false, true, false, true } do
      if exists then box:write(output, "old") end
      assert.equal(1, cc.run(box, { "gcc", "a.o", "-o", output }).status)
      assert.is_false(disk.exists(output))
    end
    assert.equal(2, cc.stats(box).hits)
  end)
end

it("a script removes a file from the temporary folder, though there was none before", function()
  box:setenv("TMPDIR", disk.make_folder(box:path "tmp"))
  cc.run(box, { "rm", "-f", "tmp/old" }):output()
  box:write("tmp/old", "")
  cc.run(box, { "rm", "-f", "tmp/old" }):output()
  assert.is_false(disk.exists "tmp/old")
end)

it("a write to a named pipe is made each time", function()
  local script = [[mkfifo p; exec 7<>p; for i in 1 2; do "$0" sh -c 'echo x >p' 7>&-; done
    echo end >p; sed /end/q <&7]]
  assert.equal("x\nx\nend", process.run { "sh", "-c", script, cc.program })
end)

it("a command that a signal cuts short is not cached, even if it succeeds", function()
  local script = "trap 'exit 0' TERM; echo ready; while :; do sleep 0.01; done"
  local counted = cc.outcome(box, function()
    local running = box:spawn { cc.program, "sh", "-c", script }
    process.eventually(function()
      return running:printed() == "ready\n"
    end)
    running:signal "TERM"
    assert.equal(0, running:wait().status)
  end)
  assert.equal("uncached: the command met a signal", counted)
end)

-- An assembler that failed would remove /dev/stdout, if it were run by root.
it("an assembler can seek in a file that is standard output", function()
  box:write("a.c", "int n = 1;")
  local script = 'gcc -c a.c; "$0" gcc -c a.c -o /dev/fd/1 >out; cmp a.o out'
  process.run { "sh", "-ec", script, cc.program }
end)

it("a command that is started again without tracing prints its output once", function()
  local script = "echo out; echo err >&2; strace -o /dev/null echo traced; exit 3"
  local ended = cc.run(box, { "sh", "-c", script })
  assert.same({ 3, "out\ntraced\n", "err\n" }, { ended.status, ended.stdout, ended.stderr })
end)

it("a limit on file size that only the cache exceeds fails no command", function()
  assert.equal("ran", process.run { "sh", "-c", 'ulimit -f 1; "$0" echo ran | cat', cc.program })
end)

describe("random scripts in random folders", function()
  local PATHS = { "a", "b", "c", "d", "d/a" }
  -- Each P becomes a path, and each N a digit.
  local STATES = { "echo N >P", "echo N >P", "mkdir d", "ln -s P P", "ln P P", "chmod 700 P" }
  -- stylua: ignore
  local STEPS = {
    "echo N >P", "echo N >P", "echo N >P", "echo N >>P", ": >P", ": >>P", ": <>P", "cat P",
    "cat P >P", "rm P", "rm -f P", "rm -rf P", "mv P P", "cp P P", "cp -r P P", "mkdir P",
    "mkdir -p P", "rmdir P", "ln -s P P", "ln -sf P P", "ln P P", "chmod 700 P", "chmod +x P",
    "touch P", "ls", "test -e P && echo N", "test -x P && echo N", "test -L P && echo N",
    "echo N >draft; mv draft P", "install P P", "truncate -s N P", "(set -C; echo N >P)",
  }
  local SCRIPTS = tonumber(os.getenv "KILN_TEST_SCRIPTS" or 40)

  local function pick(list)
    return list[math.random(#list)]
  end

  local function random_script(steps, length)
    local lines = {}
    for i = 1, length do
      lines[i] = pick(steps):gsub("[PN]", function(letter)
        return letter == "P" and pick(PATHS) or tostring(math.random(2))
      end)
    end
    return table.concat(lines, "; ")
  end

  it("leave what they do bare", function()
    seeds.start(22)
    for _ = 1, SCRIPTS do
      local states = { "", random_script(STATES, 3), random_script(STATES, 5) }
      table.insert(states, states[2] .. "; " .. random_script(STATES, 2))
      local order = {}
      for i = 1, 6 do
        order[i] = pick(states)
      end
      compare(random_script(STEPS, math.random(3)), order)
    end
    assert.is_true(cc.stats(box).hits > SCRIPTS)
  end)
end)

it("holds a large output only once on a miss", function()
  local BYTES = 32 * 2 ^ 20
  local WEIGH = [[
    local ffi = require "ffi"
    ffi.cdef "struct usage { long times[4], peak, rest[13]; }; int getrusage(int, struct usage *);"
    local program, bytes = ...
    process.run { program, "sh", "-c", ("head -c %d /dev/zero >out"):format(bytes) }
    local CHILDREN, usage = -1, ffi.new "struct usage"
    ffi.C.getrusage(CHILDREN, usage)
    print(1024 * tonumber(usage.peak))]]
  local small = box:run(WEIGH, { arguments = { cc.program, 1 } })
  local large = box:run(WEIGH, { arguments = { cc.program, BYTES } })
  local copies = (tonumber(large) - tonumber(small)) / BYTES
  assert.equal(2, cc.stats(box).misses)
  assert.is_true(copies > 0.5 and copies < 1.5, copies .. " copies")
end)

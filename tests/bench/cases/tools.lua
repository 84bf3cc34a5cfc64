local bench = require "bench.bench"
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local toolchains = require "support.toolchains"

local ROUNDS = 7

-- Each source is a small matrix product with a number in it.
local GO = [[
package main
import "fmt"
func product(c, a, b []float32, n int) {
  for i := range n { for k := range n { for j := range n {
    c[i*n+j] += %d * a[i*n+k] * b[k*n+j]
  } } }
}
func main() { m := make([]float32, 16); product(m, m, m, 4); fmt.Println(m) }]]
local ZIG = [[
export fn product(c: [*]f32, a: [*]const f32, b: [*]const f32, n: usize) void {
  for (0..n) |i| for (0..n) |k| for (0..n) |j| { c[i*n+j] += %d * a[i*n+k] * b[k*n+j]; };
}]]
local RUST = [[
#[no_mangle] pub unsafe extern "C" fn product(c: *mut f32, a: *const f32, b: *const f32, n: usize) {
  for i in 0..n { for k in 0..n { for j in 0..n {
    *c.add(i*n+j) += %d.0 * *a.add(i*n+k) * *b.add(k*n+j);
  } } }
}]]
local JAVA = [[
class K {
  static void product(float[] c, float[] a, float[] b, int n) {
    for (int i = 0; i < n; i++) for (int k = 0; k < n; k++) for (int j = 0; j < n; j++)
      c[i*n+j] += %d * a[i*n+k] * b[k*n+j];
  }
}]]
local CARGO_MANIFEST = [[
package = { name = "kernel", version = "0.0.0", edition = "2021" }
lib = { path = "kernel.rs", crate-type = ["cdylib"] }
]]

-- A tool with no example backend runs as a command.
local TOOLS = {
  {
    file = "kernel.go",
    source = GO,
    command = "go build -trimpath -o kernel kernel.go",
    output = "kernel",
    caches = { go = { env = "GOCACHE", shared = true } },
  },
  {
    file = "kernel.zig",
    source = ZIG,
    command = "zig build-lib -dynamic -OReleaseFast -fstrip kernel.zig",
    backend = "zig",
  },
  {
    file = "kernel.rs",
    source = RUST,
    command = "cargo build --release --offline --quiet --target-dir=target",
    backend = "rust",
  },
  {
    file = "K.java",
    source = JAVA,
    command = "javac K.java",
    output = "K.class",
    noise = "/tmp/hsperfdata_*",
  },
}

local function seconds_of(action, ...)
  local start = process.now()
  action(...)
  return process.now() - start
end

--- The bare tool builds each new source in one folder, as it would for a person who edits a file.
local function compare(tool)
  local argv = {}
  for word in tool.command:gmatch "%S+" do
    table.insert(argv, word)
  end
  local folder = bench.folder .. "/" .. argv[1]
  local env = { PATH = toolchains.path, GOCACHE = folder .. ".cache" }
  env.ZIG_GLOBAL_CACHE_DIR = env.GOCACHE
  disk.write(folder .. "/Cargo.toml", CARGO_MANIFEST)
  local number = 0

  local function build(outcome)
    local source = tool.source:format(number)
    local request = { source = source }
    if not tool.backend then
      request = { files = { [tool.file] = source }, steps = { argv }, outputs = { tool.output } }
      request.caches = tool.caches
      request.noise = tool.noise
    end
    request.env = { PATH = toolchains.path }
    assert(kiln.build(tool.backend or "command", request).outcome == outcome)
  end
  local function miss()
    number = number + 1
    return seconds_of(build, "compiled")
  end
  local function bare()
    disk.write(folder .. "/" .. tool.file, tool.source:format(number))
    return seconds_of(process.run, argv, { cwd = folder, env = env, seconds = 600 })
  end

  bench.paired(1, miss, bare) -- This warms both sides' caches.
  local by_kiln, by_tool, ratio = bench.paired(ROUNDS, miss, bare)
  bench.time(argv[1] .. ": bare, with its warm cache", by_tool)
  bench.time(argv[1] .. ": a miss", by_kiln)
  bench.time(argv[1] .. ": a hit", seconds_of(build, "cached"))
  bench.figure(argv[1] .. ": a miss / bare", ratio, "<= 1.5")
end

local function run()
  local settings =
    { cache_dir = bench.new_cache(), plugin_path = disk.root .. "/examples/backends" }
  for _, tool in ipairs(TOOLS) do
    kiln.config.patch(settings, compare, tool)
  end
end

return { title = "toolchains that have caches of their own", run = run }

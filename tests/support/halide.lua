-- Helpers for the tests of the halide backend: the installed Halides, and one small generator in
-- each of the forms that the backend takes.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local toolchains = require "support.toolchains"

local M = {}

local wheel_python = toolchains.python "halide"

--- The installed Halides: the toolchain's name, the Python that has it, and where its parts are.
M.DEBIAN = {
  name = "halide-14",
  python = "/usr/bin/python3",
  headers = "/usr/include/halide14",
  library = ("/usr/lib/%s-linux-gnu/libHalide14.so"):format(kiln.cpu.arch),
  main = "/usr/src/halide14/GenGen.cpp",
}
M.WHEEL = { name = "halide", python = wheel_python }
if wheel_python then
  local home =
    process.run { wheel_python, "-B", "-c", "import halide; print(halide.install_dir())" }
  local lib = home .. (disk.exists(home .. "/lib64") and "/lib64" or "/lib")
  M.WHEEL.home, M.WHEEL.headers = home, home .. "/include"
  M.WHEEL.library, M.WHEEL.main = lib .. "/libHalide.so", lib .. "/libHalide_GenGen.a"
end
M.ALL = { M.DEBIAN, M.WHEEL }

--- This generator computes input * k + the next input in the row, and adds 1 if `plus` is set.
M.CPP = [[
#include "Halide.h"
struct Scale : Halide::Generator<Scale> {
  GeneratorParam<int> k{"k", 1};
  GeneratorParam<bool> plus{"plus", true};
  Input<Buffer<float>> input{"input", 2};
  Output<Buffer<float>> output{"output", 2};
  void generate() {
    Halide::Var x, y;
    output(x, y) = input(x, y) * k + input(x + 1, y) + (plus ? 1 : 0);
    input.set_estimates({{0, 1025}, {0, 64}});
    output.set_estimates({{0, 1024}, {0, 64}});
  }
};
HALIDE_REGISTER_GENERATOR(Scale, scale)
]]

--- This is the same generator as a Python class.
M.CLASS = [[
import halide as hl
@hl.generator()
class Scale:
    k = hl.GeneratorParam(1)
    plus = hl.GeneratorParam(True)
    input = hl.InputBuffer(hl.Float(32), 2)
    output = hl.OutputBuffer(hl.Float(32), 2)
    def generate(g):
        x, y = hl.vars("x y")
        g.output[x, y] = g.input[x, y] * g.k + g.input[x + 1, y] + int(g.plus)
        g.input.set_estimates([(0, 1025), (0, 64)])
        g.output.set_estimates([(0, 1024), (0, 64)])
hl.main()
]]

--- Returns a Python generator function in which `input`, `output`, `x` and `y` are defined. The
--- body may add to `inputs`.
function M.python(body)
  return ([[
import halide as hl
def scale(target, k=1, plus=True):
    input, output = hl.ImageParam(hl.Float(32), 2, "input"), hl.Func("output")
    inputs, x, y = [input], hl.Var("x"), hl.Var("y")
    %s
    return inputs, output
]]):format((body:gsub("\n%s*", "\n    ")))
end

--- This is the same generator as a Python function.
M.FUNCTION = M.python [[output[x, y] = input[x, y] * k + input[x + 1, y] + int(plus)
  input.set_estimates([(0, 1025), (0, 64)])
  output.set_estimates([(0, 1024), (0, 64)])]]

--- Returns a new tensor that holds 0, 1, 2 and so on.
function M.counting(height, width, type)
  local tensor = kiln.tensor(type or "fp32", { shape = { height, width } })
  local numbers = tensor:pointer()
  for i = 0, height * width - 1 do
    numbers[i] = i
  end
  return tensor
end

--- Returns a two-dimensional tensor's elements, as a list of rows.
function M.rows(tensor)
  local rows, numbers = {}, tensor:pointer()
  for y = 1, tensor.shape[1] do
    rows[y] = {}
    for x = 1, tensor.shape[2] do
      rows[y][x] = numbers[(y - 1) * tensor.strides[1] + (x - 1) * tensor.strides[2]]
    end
  end
  return rows
end

--- Raises an error unless a pipeline computes what the generators above do.
function M.check_scale(pipeline, k, plus)
  local output = kiln.tensor("fp32", { shape = { 64, 1024 } })
  pipeline(M.counting(64, 1025), output)
  for y, row in ipairs(M.rows(output)) do
    for x, got in ipairs(row) do
      local input = (y - 1) * 1025 + x - 1
      local wanted = input * k + input + 1 + (plus or 1)
      if got ~= wanted then error(("at %d, %d: %g, not %g"):format(y, x, got, wanted), 2) end
    end
  end
end

--- Gives all of a file's tests one cache, in `folder`. Call it after making the sandbox.
function M.share_cache(box, before_each, teardown)
  local folder = disk.temporary_folder()
  before_each(function()
    box:setenv("KILN_CACHE_DIR", folder .. "/cache")
  end)
  teardown(function()
    process.eventually(function() -- A runner may still be clearing up.
      return pcall(disk.remove, folder)
    end)
  end)
  return folder
end

return M

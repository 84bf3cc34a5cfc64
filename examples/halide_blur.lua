-- This example blurs a picture with a Halide generator, checks the result against a plain loop, and
-- writes the picture before and after.
--   kiln run examples/halide_blur.lua [FOLDER]
local ffi = require "ffi"
local kiln = require "kiln"

local GENERATOR = [[
#include "Halide.h"
using namespace Halide;

struct Blur : Generator<Blur> {
  GeneratorParam<int> radius{"radius", 1};
  Input<Buffer<uint8_t>> input{"input", 3};
  Output<Buffer<uint8_t>> output{"output", 3};

  void generate() {
    Var c, x, y, strip;
    int side = 2 * radius + 1;
    RDom r(-side / 2, side);
    Func edged = BoundaryConditions::repeat_edge(input), across, down;
    across(c, x, y) += cast<int>(edged(c, x + r, y));
    down(c, x, y) += across(c, x, y + r);
    output(c, x, y) = cast<uint8_t>(down(c, x, y) / (side * side));

    output.bound(c, 0, 3).unroll(c).split(y, strip, y, 32).parallel(strip);
    across.compute_at(output, strip);
  }
};
HALIDE_REGISTER_GENERATOR(Blur, blur)
]]
local HEIGHT, WIDTH = 240, 320
local RADIUS = 4
local SHAPE = { HEIGHT, WIDTH, 3 } -- Halide counts dimensions from the other end: c, x, y.

local function index(y, x, c)
  return (y * WIDTH + x) * 3 + c
end

--- Draws rings over a chessboard.
local function draw(pixels)
  for y = 0, HEIGHT - 1 do
    for x = 0, WIDTH - 1 do
      local distance = math.sqrt((x - WIDTH / 2) ^ 2 + (y - HEIGHT / 2) ^ 2)
      local is_ring = distance < 100 and distance % 25 > 12
      local grey = (math.floor(x / 20) + math.floor(y / 20)) % 2 * 200
      for c, shade in ipairs(is_ring and { 255, distance * 2, 0 } or { grey, grey, 255 }) do
        pixels[index(y, x, c - 1)] = shade
      end
    end
  end
end

--- Blurs one value without Halide, repeating the picture's edges as the generator does.
local function mean_around(pixels, y, x, c)
  local sum = 0
  for row = y - RADIUS, y + RADIUS do
    for column = x - RADIUS, x + RADIUS do
      local inside_y = math.min(math.max(row, 0), HEIGHT - 1)
      local inside_x = math.min(math.max(column, 0), WIDTH - 1)
      sum = sum + pixels[index(inside_y, inside_x, c)]
    end
  end
  return math.floor(sum / (2 * RADIUS + 1) ^ 2)
end

local function check(sharp, blurred)
  for y = 0, HEIGHT - 1 do
    for x = 0, WIDTH - 1 do
      for c = 0, 2 do
        assert(blurred[index(y, x, c)] == mean_around(sharp, y, x, c), "the two blurs differ")
      end
    end
  end
end

local function write_picture(name, pixels)
  local path = (arg[1] or ".") .. "/" .. name
  local file = assert(io.open(path, "wb"))
  assert(
    file:write(("P6 %d %d 255\n"):format(WIDTH, HEIGHT), ffi.string(pixels, HEIGHT * WIDTH * 3))
  )
  assert(file:close())
  print("wrote " .. path)
end

local artifact = kiln.build("halide", { source = GENERATOR, params = { radius = RADIUS } })
local blur = artifact:load()
local sharp, blurred = kiln.tensor("u8", { shape = SHAPE }), kiln.tensor("u8", { shape = SHAPE })

draw(sharp:pointer())
blur { input = sharp, output = blurred }
check(sharp:pointer(), blurred:pointer())
print(("a blur of radius %d agrees with a plain loop (%s)"):format(RADIUS, artifact.outcome))
write_picture("sharp.ppm", sharp:pointer())
write_picture("blurred.ppm", blurred:pointer())

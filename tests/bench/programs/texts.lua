-- texts FROM TO STEP: asks for entries that hold a line of text and take no compiler to make.
local kiln = require "kiln"
local now = require "bench.programs.clock"

local BATCH = 1000

kiln.backend {
  name = "text",
  options = { text = { type = "string" } },
  plan = function(request)
    return { files = { text = request.text }, steps = {}, outputs = { "text" } }
  end,
}

local start, futures = now(), {}
for i = tonumber(arg[1]), tonumber(arg[2]), tonumber(arg[3]) do
  futures[#futures + 1] = kiln.submit("text", { text = tostring(i) })
  if #futures == BATCH then
    kiln.wait(futures)
    futures = {}
  end
end
kiln.wait(futures)
print(require("dkjson").encode { seconds = now() - start, compiles = kiln.stats().compiles })

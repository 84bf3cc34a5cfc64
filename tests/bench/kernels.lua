-- Families of kernels. In each, the `add` of kernel i gives a + b + i.
local M = {}

function M.tiny(i)
  return ('extern "C" int add(int a, int b) { return a + b + %d; }\n'):format(i)
end

local LOOPS = {
  "for (long k = 0; k < n; k++) y[k] += @ * x[k];",
  "float sum = @; for (long k = 0; k < n; k++) sum += x[k] * y[k]; y[0] = sum;",
  "for (long k = 1; k < n; k++) y[k] = y[k - 1] + x[k] / @;",
  "for (long k = 1; k + 1 < n; k++) y[k] = x[k - 1] - @ * x[k] + x[k + 1];",
  "for (long k = 0; k < n; k++) y[k] = x[k] > @ ? x[k] : 0;",
}
local WORK = 'extern "C" void work(const float *x, float *y, long n) {\n  %s\n}\n'

--- Writes kernel i, whose function `work` is one of several bodies, with i in place of "@".
local function with_work(bodies, i)
  return WORK:format((bodies[i % #bodies + 1]:gsub("@", i))) .. M.tiny(i)
end

function M.loops(i)
  return with_work(LOOPS, i)
end

--- Makes a family whose kernels begin with the same standard headers, and use them.
local function with_headers(headers, bodies)
  local includes = headers:gsub("(%S+) ?", "#include <%1>\n")
  return function(i)
    return includes .. with_work(bodies, i)
  end
end

M.algorithms = with_headers("algorithm cmath cstdint numeric vector", {
  "std::vector<float> t(x, x + n); y[0] = std::accumulate(t.begin(), t.end(), @.f);",
  "std::transform(x, x + n, y, [](float v) { return std::tanh(v * @); });",
  "y[0] = *std::max_element(x, x + n) - @;",
  "for (std::int64_t k = 0; k < n; k++) y[k] = std::clamp(std::exp(x[k]), 0.f, @.f);",
})

M.numerics = with_headers("algorithm cmath complex functional limits numeric random", {
  "for (long k = 0; k < n; k++) y[k] = std::abs(std::complex<float>(x[k], @));",
  "std::minstd_rand random(@); for (long k = 0; k < n; k++) y[k] = x[k] * (random() & 1);",
  "y[0] = std::inner_product(x, x + n, y, @.f, std::plus<>(), std::multiplies<>());",
  "for (long k = 0; k < n; k++) y[k] = std::fmin(x[k] * @, std::numeric_limits<float>::max());",
})

M.utilities = with_headers("array cstring memory optional span string tuple", {
  "auto t = std::make_unique<float[]>(n); std::memcpy(t.get(), x, 4 * n); y[0] = t[n / @];",
  "std::array<float, 8> t{}; for (long k = 0; k < n; k++) t[k % 8] += x[k]; y[0] = t[@ % 8];",
  "for (float v : std::span(x, n)) *y++ = v + @;",
  "std::optional<float> t; if (n > @) t = *x; std::tie(*y, n) = std::tuple(t.value_or(1), 0);",
})

M.HEADER_SETS = { "algorithms", "numerics", "utilities" }

--- Takes the sets of headers in turn.
function M.mixed(i)
  return M[M.HEADER_SETS[i % #M.HEADER_SETS + 1]](i)
end

return M

-- Families of kernels. In each, the `add` of kernel i gives a + b + i.
local M = {}

function M.tiny(i)
  return ('extern "C" int add(int a, int b) { return a + b + %d; }\n'):format(i)
end

function M.heavy(i)
  return ([[
#include <algorithm>
#include <cmath>
#include <complex>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>
extern "C" int add(int a, int b) {
  std::vector<int> terms{a, b, %d};
  return std::accumulate(terms.begin(), terms.end(), 0);
}
]]):format(i)
end

return M

// Calls a kernel inside a try block, because a C++ exception that reaches JIT-compiled code aborts
// the process. This is a library of its own, so that only kernels that can throw load the C++
// runtime.
//
// The x86-64 and AArch64 ABIs assign integer and floating-point arguments independently. So one
// wrapper that forwards N integers and the eight floating-point registers serves every signature
// with N integers or pointers and at most eight floats or doubles, in any order.
#include "loader/exceptions.h"

#include <cstdint>
#include <utility>

namespace {

// Together with the Call, this is nearly as many arguments as LuaJIT's FFI can pass.
constexpr std::size_t INTEGERS_MAX = 32;

// The function to call, and the exception that it threw. lua/kiln/load/calls.lua declares the same
// structure.
struct Call {
  void *target;
  int threw;
  char what[500];
};

template <std::size_t> using Integer = std::uint64_t;
using F = double;

template <class Result, std::size_t... I>
Result wrapper(Call *call, F a, F b, F c, F d, F e, F f, F g, F h, Integer<I>... integers) {
  using Target = Result (*)(F, F, F, F, F, F, F, F, Integer<I>...);
  try {
    return reinterpret_cast<Target>(call->target)(a, b, c, d, e, f, g, h, integers...);
  } catch (...) {
    kiln::describe_exception(call->what, sizeof call->what);
    call->threw = 1;
    return 0;
  }
}

template <class Result, std::size_t... I> void *address_of(std::index_sequence<I...>) {
  return reinterpret_cast<void *>(&wrapper<Result, I...>);
}

// Returns the wrapper that forwards `count` integers, or null if there is none.
template <class Result, std::size_t... N>
void *pick_wrapper(std::size_t count, std::index_sequence<N...>) {
  void *wrappers[] = {address_of<Result>(std::make_index_sequence<N>())...};
  return count < sizeof...(N) ? wrappers[count] : nullptr;
}

} // namespace

// Returns the wrapper for a function with so many integer or pointer arguments, or null if there
// are too many. The wrapper takes a Call, followed by the function's own arguments.
extern "C" [[gnu::visibility("default")]] void *kiln_guard(int integers, bool returns_float) {
  [[maybe_unused]] static const bool warm = kiln::warm_unwinder();
  auto counts = std::make_index_sequence<INTEGERS_MAX + 1>();
  auto count = static_cast<std::size_t>(integers);
  return returns_float ? pick_wrapper<double>(count, counts)
                       : pick_wrapper<std::uint64_t>(count, counts);
}

// Calls a function inside a try block, since an exception that reaches JIT-compiled code aborts the
// process. This is a library of its own, so that only kernels that can throw bring in C++.
//
// The x86-64 and AArch64 ABIs assign integer and floating-point arguments independently. So one
// guard that forwards N integers and the eight floating-point registers serves every signature with
// N integers or pointers and at most eight floats or doubles, in any order.
#include <cstdint>
#include <cstdio>
#include <exception>
#include <utility>

namespace {

constexpr std::size_t INTEGERS_MAX = 32; // Near all that the FFI can pass, with the Call.

// Declared again in lua/kiln/load/calls.lua.
struct Call {
  void *target;
  int threw;
  char what[500];
};

[[gnu::cold, gnu::noinline]] void record_exception(Call *call) {
  if (!std::current_exception()) throw; // A Lua error from a callback, on its way back to Lua.
  call->threw = 1;
  try {
    throw;
  } catch (const std::exception &exception) {
    std::snprintf(call->what, sizeof call->what, "%s", exception.what());
  } catch (const char *text) {
    std::snprintf(call->what, sizeof call->what, "%s", text);
  } catch (...) {
    std::snprintf(call->what, sizeof call->what, "not a std::exception");
  }
}

template <std::size_t> using Integer = std::uint64_t;
using F = double;

template <class Result, std::size_t... I>
Result guard(Call *call, F a, F b, F c, F d, F e, F f, F g, F h, Integer<I>... integers) {
  using Target = Result (*)(F, F, F, F, F, F, F, F, Integer<I>...);
  try {
    return reinterpret_cast<Target>(call->target)(a, b, c, d, e, f, g, h, integers...);
  } catch (...) {
    record_exception(call);
    return 0;
  }
}

template <class Result, std::size_t... I> void *address_of(std::index_sequence<I...>) {
  return reinterpret_cast<void *>(&guard<Result, I...>);
}

template <class Result, std::size_t... N> void *pick(std::size_t count, std::index_sequence<N...>) {
  void *guards[] = {address_of<Result>(std::make_index_sequence<N>())...};
  return count < sizeof...(N) ? guards[count] : nullptr;
}

// A kernel with a hidden unwinder of its own comes through the shared one's routines to be caught
// here, and those abort unless they have unwound something before.
bool warm_unwinder() {
  try {
    throw 0;
  } catch (int) {
    return true;
  }
}

} // namespace

// The guard for a function's shape, to be called with a Call before the function's own arguments.
// Null if there are too many integers.
extern "C" [[gnu::visibility("default")]] void *kiln_guard(int integers, bool returns_float) {
  [[maybe_unused]] static const bool warm = warm_unwinder();
  auto counts = std::make_index_sequence<INTEGERS_MAX + 1>();
  auto count = static_cast<std::size_t>(integers);
  return returns_float ? pick<double>(count, counts) : pick<std::uint64_t>(count, counts);
}

// Calls a kernel inside a try block, because a C++ exception that reaches JIT-compiled code aborts
// the process. This is a library of its own, so that only kernels that can throw load the C++
// runtime.
//
// The x86-64 and AArch64 ABIs assign integer and floating-point arguments independently. So one
// wrapper that forwards N integers and the eight floating-point registers serves every signature
// with N integers or pointers and at most eight floats or doubles, in any order.
#include <cstdint>
#include <cstdio>
#include <cxxabi.h>
#include <exception>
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

// Writes the text of the exception that is being handled to `what`. Call it from `catch (...)`.
//
// An exception that is not C++'s own is thrown on. It is a Lua error from a callback on its way
// back to Lua, or the unwinding of a thread that is ending. std::current_exception would
// tell too, but needs the C++ runtime of GCC 11.
[[gnu::cold, gnu::noinline]] void describe_exception(char *what, std::size_t size) {
  try {
    throw;
  } catch (const abi::__foreign_exception &) {
    throw;
  } catch (const abi::__forced_unwind &) {
    throw;
  } catch (const std::exception &exception) {
    std::snprintf(what, size, "%s", exception.what());
  } catch (const char *text) {
    std::snprintf(what, size, "%s", text);
  } catch (...) {
    std::snprintf(what, size, "not a std::exception");
  }
}

// Throws and catches one exception. A kernel may contain a private copy of the unwinder, whose
// exceptions pass through the shared unwinder's routines to be caught by kiln. Those routines abort
// unless the shared unwinder has run before.
[[gnu::constructor]] void warm_unwinder() {
  try {
    throw 0;
  } catch (int) {
    return;
  }
}

template <std::size_t> using Integer = std::uint64_t;
using F = double;

template <class Result, std::size_t... I>
Result wrapper(Call *call, F a, F b, F c, F d, F e, F f, F g, F h, Integer<I>... integers) {
  using Target = Result (*)(F, F, F, F, F, F, F, F, Integer<I>...);
  try {
    return reinterpret_cast<Target>(call->target)(a, b, c, d, e, f, g, h, integers...);
  } catch (...) {
    describe_exception(call->what, sizeof call->what);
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
  auto counts = std::make_index_sequence<INTEGERS_MAX + 1>();
  auto count = static_cast<std::size_t>(integers);
  return returns_float ? pick_wrapper<double>(count, counts)
                       : pick_wrapper<std::uint64_t>(count, counts);
}

// Calls `body(first, second)`, for a caller that is written in C. If that throws, this returns
// false and writes the exception's text to `what`, which has `size` bytes.
extern "C" [[gnu::visibility("default")]] bool kiln_catch(void (*body)(const void *, void *),
                                                          const void *first, void *second,
                                                          char *what, std::size_t size) {
  try {
    body(first, second);
    return true;
  } catch (...) {
    describe_exception(what, size);
    return false;
  }
}

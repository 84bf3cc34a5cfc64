#include "frames.h"

#include <cstdio>
#include <exception>
#include <utility>

namespace {

template <std::size_t... N> using Indices = std::index_sequence<N...>;

template <class Result, class... Words> Result call_with(void *address, Words... words) {
  return reinterpret_cast<Result (*)(Words...)>(address)(words...);
}

template <class Result, std::size_t... I, std::size_t... F, std::size_t... S>
Result spread(void *address, const kiln__word *frame, Indices<I...>, Indices<F...>, Indices<S...>) {
  return call_with<Result>(address, frame[I].integer..., frame[KILN__FLOATS + F].wide...,
                           frame[KILN__STACK + S].integer...);
}

template <class Result> Result call(const kiln__target *target, const kiln__word *frame) {
  auto integers = std::make_index_sequence<KILN__INTEGER_REGISTERS>();
  auto floats = std::make_index_sequence<KILN__FLOAT_REGISTERS>();
  auto stack = std::make_index_sequence<KILN__PARAMETERS_MAX>();
  return target->uses_stack ? spread<Result>(target->address, frame, integers, floats, stack)
                            : spread<Result>(target->address, frame, integers, floats, Indices<>());
}

// A kernel with a hidden unwinder of its own is caught through the shared one's routines, and those
// abort unless they have unwound something before.
[[gnu::constructor]] void warm_unwinder() {
  try {
    throw 0;
  } catch (int) {
    return;
  }
}

} // namespace

bool kiln__call(const kiln__target *target, kiln__word *frame, char *what) {
  try {
    if (target->returns_float)
      frame->wide = call<double>(target, frame);
    else
      frame->integer = call<uint64_t>(target, frame);
    return true;
  } catch (const std::exception &exception) {
    std::snprintf(what, KILN__WHAT_MAX, "%s", exception.what());
  } catch (const char *text) {
    std::snprintf(what, KILN__WHAT_MAX, "%s", text);
  } catch (...) {
    if (!std::current_exception()) throw; // The thread is ending.
    std::snprintf(what, KILN__WHAT_MAX, "not a std::exception");
  }
  return false;
}

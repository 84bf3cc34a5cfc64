// Calls a function as though it took every register and perhaps a full stack of words. The function
// reads only the arguments that it really has.
#include "frames.h"

#include "loader/exceptions.h"

#include <utility>

namespace {

template <std::size_t... N> using Indices = std::index_sequence<N...>;

template <class Result, class... Words> Result call_with(void *address, Words... words) {
  return reinterpret_cast<Result (*)(Words...)>(address)(words...);
}

// Passes the words of a frame as arguments: I for integer registers, F for floating-point registers
// and S for the stack.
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

[[gnu::constructor]] void prepare_to_catch() {
  kiln::warm_unwinder();
}

} // namespace

bool kiln__call(const kiln__target *target, kiln__word *frame, char *what) {
  try {
    if (target->returns_float)
      frame->wide = call<double>(target, frame);
    else
      frame->integer = call<uint64_t>(target, frame);
    return true;
  } catch (...) {
    kiln::describe_exception(what, KILN__WHAT_MAX);
    return false;
  }
}

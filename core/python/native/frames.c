/* Calls a function as though it took every register and perhaps a full stack of words. The function
 * reads only the arguments that it really has. */
#include "frames.h"

/* These repeat X for the consecutive positions from AT. */
#define TWO(X, AT) X(AT), X((AT) + 1)
#define SIX(X, AT) TWO(X, AT), TWO(X, (AT) + 2), TWO(X, (AT) + 4)
#define EIGHT(X, AT) SIX(X, AT), TWO(X, (AT) + 6)
#define SIXTEEN(X, AT) EIGHT(X, AT), EIGHT(X, (AT) + 8)
#define THIRTY_TWO(X, AT) SIXTEEN(X, AT), SIXTEEN(X, (AT) + 16)

#ifdef __x86_64__
#define INTEGERS(X) SIX(X, 0)
#else
#define INTEGERS(X) EIGHT(X, 0)
#endif

/* These list the words of a frame, with I for each integer and F for each float. */
#define REGISTERS(I, F) INTEGERS(I), EIGHT(F, KILN__FLOATS)
#define EVERYTHING(I, F)                                                                           \
  REGISTERS(I, F), THIRTY_TWO(I, KILN__STACK), THIRTY_TWO(I, KILN__STACK + 32)
_Static_assert(KILN__FLOAT_REGISTERS == 8 && KILN__PARAMETERS_MAX == 64, "the lists must match");

#define INTEGER_TYPE(AT) uint64_t
#define FLOAT_TYPE(AT) double
#define INTEGER_VALUE(AT) frame[AT].integer
#define FLOAT_VALUE(AT) frame[AT].wide
#define CALL(RESULT, WORDS)                                                                        \
  ((RESULT(*)(WORDS(INTEGER_TYPE, FLOAT_TYPE)))target->address)(WORDS(INTEGER_VALUE, FLOAT_VALUE))

kiln__catcher *volatile kiln__catch;

static void call(const void *callee, void *words) {
  const kiln__target *target = callee;
  kiln__word *frame = words;
  if (target->returns_float)
    frame->wide = target->uses_stack ? CALL(double, EVERYTHING) : CALL(double, REGISTERS);
  else
    frame->integer = target->uses_stack ? CALL(uint64_t, EVERYTHING) : CALL(uint64_t, REGISTERS);
}

bool kiln__call(const kiln__target *target, kiln__word *frame, char *what) {
  kiln__catcher *catcher = kiln__catch;
  if (catcher) return catcher(call, target, frame, what, KILN__WHAT_MAX);
  call(target, frame);
  return true;
}

#include "runner/throttle.h"

enum { FIRST_GUESS = 512 << 20, FORGETTING = 32 };

uint64_t kiln__throttle_width(const kiln__throttle *throttle) {
  uint64_t width = throttle->jobs > throttle->shyness ? throttle->jobs - throttle->shyness : 1;
  uint64_t fitting = throttle->memory / (throttle->appetite ? throttle->appetite : FIRST_GUESS);
  if (fitting < width) width = fitting;
  return width ? width : 1;
}

/* The appetite jumps to any new peak, and sinks slowly. */
void kiln__throttle_finished(kiln__throttle *throttle, uint64_t memory_used) {
  throttle->appetite -= throttle->appetite / FORGETTING;
  if (memory_used > throttle->appetite) throttle->appetite = memory_used;
  if (throttle->shyness) throttle->shyness--;
}

void kiln__throttle_killed(kiln__throttle *throttle, uint64_t running) {
  uint64_t width = running > 1 ? running / 2 : 1;
  throttle->shyness = throttle->jobs > width ? throttle->jobs - width : 0;
}

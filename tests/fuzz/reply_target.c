/* Fuzzes the parser of a job's reply, which the runner reads from a process that may have died. */
#include "fuzz.h"

#include "runner/messages.h"

bool parse(kiln__bytes input) {
  kiln__reply reply;
  kiln__entry entry;
  if (!kiln__reply_read(input, &reply)) return false;
  require_text(reply.record);
  return kiln__entry_read(reply.record, &entry);
}

void put_seed(kiln__buffer *out) {
  kiln__reply_failure(out, &(kiln__job){.backend = "c", .name = "add"}, KILN__KILLED, "killed");
}

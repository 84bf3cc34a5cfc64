#include "fuzz.h"

#include "runner/messages.h"

bool parse(kiln__bytes input) {
  kiln__answer answer;
  kiln__entry entry;
  if (!kiln__answer_read(input, &answer)) return false;
  require_text(answer.entry);
  return kiln__entry_read(answer.entry, &entry);
}

void put_seed(kiln__buffer *out) {
  kiln__answer_failure(out, &(kiln__job){.backend = "c", .name = "add"}, KILN__KILLED, "killed");
}

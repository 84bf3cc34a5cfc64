/* Fuzzes the reader of entry records. A record that is accepted must survive being written
 * again. */
#include "fuzz.h"

#include "store/outputs.h"

bool parse(kiln__bytes input) {
  static const kiln__store NOWHERE = {.root = "/dev/null"};
  kiln__entry entry, again;
  kiln__buffer record = {0}, copy = {0};
  if (!kiln__entry_read(input, &entry)) return false;
  require(entry.status <= KILN__NO_MEMORY && entry.source <= KILN__TRACED);
  require_text(entry.log);
  require(kiln__outputs_match(&NOWHERE, &entry) == !kiln__more(&entry.outputs));
  kiln__entry_write(&record, &entry);
  require(kiln__entry_read(kiln__view(&record), &again));
  kiln__entry_write(&copy, &again);
  require_prefix(&copy, kiln__view(&record));
  kiln__buffer_free(&record);
  return true;
}

void put_seed(kiln__buffer *out) {
  kiln__buffer inputs = {0}, outputs = {0};
  kiln__put_digest(&inputs, (kiln__digest){{1}});
  size_t output = kiln__open_list(&outputs);
  kiln__put_text(&outputs, "kernel.so");
  kiln__put_digest(&outputs, (kiln__digest){{2}});
  kiln__close_list(&outputs, output);
  kiln__entry_write(out, &(kiln__entry){.source = KILN__TRACED,
                                        .inputs = kiln__read(kiln__view(&inputs)),
                                        .outputs = kiln__read(kiln__view(&outputs)),
                                        .reason = "",
                                        .log = kiln__text("warning"),
                                        .backend = "c",
                                        .name = "add"});
  kiln__buffer_free(&inputs);
  kiln__buffer_free(&outputs);
}

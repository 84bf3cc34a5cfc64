/* Updates the totals in the same transaction as the record that they count. */
#include "store/totals.h"

enum { RECORD_OVERHEAD = 64 };

static const kiln__bytes NO_KEY = {"", 0};

bool kiln__get_totals(kiln__index *index, kiln__totals *totals) {
  kiln__bytes value;
  if (!kiln__get(index, KILN__TOTALS, NO_KEY, &value) || value.size != sizeof *totals) return false;
  memcpy(totals, value.at, sizeof *totals);
  return true;
}

void kiln__put_totals(kiln__index *index, const kiln__totals *totals) {
  kiln__put(index, KILN__TOTALS, NO_KEY, (kiln__bytes){(const char *)totals, sizeof *totals});
}

bool kiln__read_totals(kiln__store *store, kiln__totals *totals) {
  if (!kiln__begin(store, KILN__READ)) return false;
  bool known = kiln__get_totals(&store->index, totals);
  return kiln__end(store) && known;
}

/* The totals may be too low until the next eviction, so a subtraction stops at 0. */
static uint64_t add(uint64_t total, int sign, uint64_t amount) {
  if (sign > 0) return total + amount;
  return total > amount ? total - amount : 0;
}

void kiln__add_to_totals(kiln__index *index, int entries, uint64_t bytes) {
  kiln__totals totals;
  if (!kiln__get_totals(index, &totals)) return;
  totals.bytes = add(totals.bytes, entries, bytes);
  totals.entries = add(totals.entries, entries, 1);
  kiln__put_totals(index, &totals);
}

bool kiln__forget(kiln__index *index, kiln__table table, kiln__entry_id id) {
  kiln__bytes record;
  kiln__entry stored;
  if (!kiln__get(index, table, kiln__raw_id(&id), &record)) return false;
  if (kiln__entry_read(record, &stored)) kiln__add_to_totals(index, -1, stored.bytes);
  kiln__drop(index, table, kiln__raw_id(&id));
  return true;
}

uint64_t kiln__blob_bytes(kiln__bytes value) {
  return value.size + RECORD_OVERHEAD;
}

bool kiln__put_blob(kiln__store *store, kiln__digest name, kiln__bytes value) {
  kiln__index *index = &store->index;
  kiln__totals totals;
  kiln__bytes old;
  if (!kiln__begin(store, KILN__WRITE)) return false;
  if (kiln__get_totals(index, &totals)) {
    if (kiln__get(index, KILN__BLOBS, kiln__raw(&name), &old))
      totals.bytes = add(totals.bytes, -1, kiln__blob_bytes(old));
    totals.bytes += kiln__blob_bytes(value);
    kiln__put_totals(index, &totals);
  }
  kiln__put(index, KILN__BLOBS, kiln__raw(&name), value);
  return kiln__end(store);
}

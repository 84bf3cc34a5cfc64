/* Splits a scan into transactions, and resumes each where the last one stopped. */
#include "store/pass.h"

#include "base/clock.h"

enum { RECORDS_AT_ONCE = 256 };

/* A pause lasts as long as the transaction before it, up to this many seconds. A process that waits
 * for the lock tries it at least this often. */
static const double LONGEST_PAUSE = 0.01;

bool kiln__pass_resume(kiln__pass *pass) {
  if (pass->is_open || pass->failed) return !pass->failed;
  if (pass->duration) kiln__sleep(pass->duration < LONGEST_PAUSE ? pass->duration : LONGEST_PAUSE);
  pass->is_open = kiln__begin(pass->store, KILN__WRITE);
  pass->failed = !pass->is_open;
  pass->began = kiln__now();
  return pass->is_open;
}

bool kiln__pass_pause(kiln__pass *pass) {
  if (!pass->is_open) return false;
  bool is_written = kiln__end(pass->store);
  pass->is_open = false;
  pass->unwritten |= !is_written;
  pass->duration = kiln__now() - pass->began;
  return is_written;
}

typedef struct {
  kiln__record_visitor *visit;
  void *context;
  char last[KILN__KEY_MAX];
  size_t last_size;
  bool has_advanced;
} bookmark;

/* Each transaction starts at the last record of the one before, which must not be visited twice. */
static bool visit_if_new(void *context, kiln__bytes key, kiln__bytes value) {
  bookmark *place = context;
  if (key.size == place->last_size && memcmp(key.at, place->last, key.size) == 0) return true;
  memcpy(place->last, key.at, key.size);
  place->last_size = key.size;
  place->has_advanced = true;
  return place->visit(place->context, key, value);
}

void kiln__pass_scan(kiln__pass *pass, kiln__table table, kiln__record_visitor *visit,
                     void *context) {
  kiln__index *index = &pass->store->index;
  bookmark place = {.visit = visit, .context = context};
  while (kiln__pass_resume(pass)) {
    kiln__range rest = {.first = {place.last, place.last_size}, .limit = RECORDS_AT_ONCE};
    place.has_advanced = false;
    bool has_more = kiln__scan_range(index, table, rest, visit_if_new, &place) == rest.limit;
    pass->failed |= index->error || (has_more && !place.has_advanced);
    if (!has_more) return;
    kiln__pass_pause(pass);
  }
}

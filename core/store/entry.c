/* Encodes and decodes entry records, and reads them from the index. */
#include "store/entry.h"

#include "base/clock.h"

#include <fcntl.h>

void kiln__entry_write(kiln__buffer *out, const kiln__entry *entry) {
  kiln__put_bytes(out, kiln__raw_id(&entry->id));
  kiln__put_number(out, entry->status);
  kiln__put_number(out, entry->source);
  kiln__put_list(out, entry->inputs);
  kiln__put_list(out, entry->outputs);
  kiln__put_number(out, (double)entry->bytes);
  kiln__put_number(out, entry->seconds);
  kiln__put_number(out, entry->created);
  kiln__put_number(out, (double)entry->step);
  kiln__put_text(out, entry->reason);
  kiln__put_bytes(out, entry->log);
  kiln__put_text(out, entry->backend);
  kiln__put_text(out, entry->name);
  if (!entry->revision) return;
  kiln__put_number(out, (double)entry->revision);
  kiln__put_digest(out, entry->fingerprint);
}

bool kiln__entry_read(kiln__bytes record, kiln__entry *entry) {
  kiln__reader in = kiln__read(record);
  kiln__take_fixed(&in, &entry->id, sizeof entry->id);
  uint64_t status = kiln__take_count(&in);
  uint64_t source = kiln__take_count(&in);
  entry->status = (kiln__status)status;
  entry->source = (kiln__dependency_source)source;
  entry->inputs = kiln__take_list(&in);
  entry->outputs = kiln__take_list(&in);
  entry->bytes = kiln__take_count(&in);
  entry->seconds = kiln__take_number(&in);
  entry->created = kiln__take_number(&in);
  entry->step = kiln__take_count(&in);
  entry->reason = kiln__take_text(&in);
  entry->log = kiln__take_bytes(&in);
  entry->backend = kiln__take_text(&in);
  entry->name = kiln__take_text(&in);
  entry->revision = kiln__more(&in) ? kiln__take_count(&in) : 0;
  entry->fingerprint = entry->revision ? kiln__take_digest(&in) : (kiln__digest){0};
  return !in.bad && status <= KILN__NO_MEMORY && source <= KILN__TRACED;
}

kiln__digest kiln__variant_of(const kiln__entry *entry) {
  if (entry->source == KILN__UNCACHED) return kiln__unique();
  kiln__digest parts[] = {kiln__hash(kiln__rest(entry->inputs)),
                          kiln__hash(kiln__rest(entry->outputs)),
                          {{entry->status, entry->source}},
                          entry->fingerprint};
  /* The variants of revision 0 have no fingerprint in them, and must not change. */
  size_t size = entry->revision ? sizeof parts : sizeof parts - sizeof entry->fingerprint;
  return kiln__hash((kiln__bytes){(const char *)parts, size});
}

/* An entry that was built on a prerequisite, such as a precompiled header, has a second
 * manifest. */
bool kiln__entry_is_suspect(kiln__entry entry) {
  if (entry.revision) return false;
  if (kiln__more(&entry.inputs)) kiln__take_digest(&entry.inputs);
  return entry.status != KILN__BUILT || entry.source != KILN__TRACED || kiln__more(&entry.inputs);
}

/* Every cache hit needs this path, so it is built without printf. */
char *kiln__entry_folder(const kiln__store *store, kiln__entry_id id, kiln__path folder) {
  enum { KEY = sizeof "objects/" - 1, VARIANT = KEY + sizeof(kiln__hex) };
  char name[VARIANT + sizeof(kiln__hex)] = "objects/";
  kiln__to_hex(name + KEY, id.key);
  kiln__to_hex(name + VARIANT, id.variant);
  name[VARIANT - 1] = '-';
  return kiln__join(folder, store->root, name);
}

int64_t kiln__entry_used(const kiln__store *store, kiln__entry_id id) {
  kiln__path folder;
  struct stat info;
  if (lstat(kiln__entry_folder(store, id, folder), &info) != 0) return 0;
  return kiln__nanoseconds(info.st_mtim) | 1;
}

void kiln__entry_touch(const kiln__store *store, kiln__entry_id id) {
  kiln__path folder;
  if (store->writable) utimensat(AT_FDCWD, kiln__entry_folder(store, id, folder), NULL, 0);
}

static bool add_record(void *records, kiln__bytes key, kiln__bytes record) {
  (void)key;
  kiln__put_bytes(records, record);
  return true;
}

void kiln__list_entries(kiln__store *store, kiln__table table, kiln__bytes start,
                        kiln__buffer *records) {
  if (!kiln__begin(store, KILN__READ)) return;
  kiln__scan(&store->index, table, start, add_record, records);
  kiln__end(store);
}

void kiln__entries(kiln__store *store, const kiln__digest *key, kiln__buffer *records) {
  size_t before = records->size;
  kiln__list_entries(store, KILN__ENTRIES, key ? kiln__raw(key) : kiln__text(""), records);
  if (key && records->size > before && !kiln__presence_has(&store->presence, *key))
    kiln__presence_add(&store->presence, *key);
}

void kiln__scan_entries(kiln__store *store, kiln__digest key, kiln__buffer *records) {
  kiln__scan(&store->index, KILN__ENTRIES, kiln__raw(&key), add_record, records);
}

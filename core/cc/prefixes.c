/* Stores and recalls the prefixes of kiln-cc's keys. They are an ordinary blob of the index, so
 * eviction bounds how many there are. */
#include "cc/prefixes.h"

#include "cc/output.h"
#include "kiln.h"
#include "store/digests.h"
#include "store/totals.h"

#include <sys/ioctl.h>
#include <unistd.h>

kiln__streams kiln__describe_streams(void) {
  kiln__streams streams = {.is_merged = kiln__is_output_merged()};
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
    struct winsize size;
    streams.widths[fd] = ioctl(fd, TIOCGWINSZ, &size) == 0 ? size.ws_col : -1;
  }
  return streams;
}

/* Frees a buffer, and returns its hash. */
static kiln__digest hash_and_free(kiln__buffer *buffer) {
  kiln__digest digest = buffer->failed ? kiln__unique() : kiln__hash(kiln__view(buffer));
  kiln__buffer_free(buffer);
  return digest;
}

static void put_vector(kiln__buffer *out, char **vector) {
  size_t list = kiln__open_list(out);
  for (; *vector; vector++) kiln__put_text(out, *vector);
  kiln__close_list(out, list);
}

/* Returns the blob's name. The processor cannot change within one boot, so the boot's id stands for
 * it. */
static kiln__digest name_of(const kiln__store *store, const char *folder) {
  kiln__buffer parts = {0};
  kiln__streams streams = kiln__describe_streams();
  kiln__put_text(&parts, "prefixes " KILN_VERSION);
  kiln__put_text(&parts, store->boot);
  kiln__put_text(&parts, folder);
  kiln__put_number(&parts, kiln__umask());
  kiln__put_bytes(&parts, (kiln__bytes){(const char *)&streams, sizeof streams});
  for (char **variable = environ; *variable; variable++)
    kiln__put_bytes(&parts, (kiln__bytes){*variable, strcspn(*variable, "=")});
  return hash_and_free(&parts);
}

static kiln__digest hash_values(kiln__bytes mask) {
  kiln__buffer values = {0};
  size_t count = 0;
  for (; environ[count]; count++)
    if (count < mask.size && mask.at[count] == '1') kiln__put_text(&values, environ[count]);
  values.failed |= count != mask.size;
  return hash_and_free(&values);
}

static void put_groups(kiln__buffer *blob, kiln__reader groups) {
  size_t list = kiln__open_list(blob);
  while (kiln__more(&groups)) {
    kiln__reader given = kiln__take_list(&groups);
    size_t group = kiln__open_list(blob);
    kiln__append(blob, given.at, kiln__rest(given).size);
    kiln__put_digest(blob, hash_values(kiln__take_bytes(&given)));
    kiln__close_list(blob, group);
  }
  kiln__close_list(blob, list);
}

static uint64_t stat_hash_of(const char *path, bool *is_racy) {
  struct stat info;
  if (stat(path, &info) != 0) return 0;
  *is_racy |= kiln__is_racy(&info);
  return kiln__hash_stat(&info);
}

void kiln__remember_prefixes(kiln__store *store, const char *folder, kiln__reader groups,
                             kiln__reader paths) {
  kiln__buffer blob = {0};
  bool is_racy = false;
  put_groups(&blob, groups);
  size_t files = kiln__open_list(&blob);
  while (kiln__more(&paths)) {
    const char *path = kiln__take_text(&paths);
    uint64_t stat_hash = stat_hash_of(path, &is_racy);
    kiln__put_text(&blob, path);
    kiln__put_bytes(&blob, (kiln__bytes){(const char *)&stat_hash, sizeof stat_hash});
  }
  kiln__close_list(&blob, files);
  if (store->boot[0] && !is_racy && !blob.failed)
    kiln__put_blob(store, name_of(store, folder), kiln__view(&blob));
  kiln__buffer_free(&blob);
}

static bool are_unchanged(kiln__reader files) {
  bool is_racy = false;
  while (kiln__more(&files)) {
    uint64_t stat_hash;
    const char *path = kiln__take_text(&files);
    kiln__take_fixed(&files, &stat_hash, sizeof stat_hash);
    if (stat_hash != stat_hash_of(path, &is_racy)) return false;
  }
  return true;
}

/* Appends a group's prefixes if it holds, and returns whether it does. */
static bool recall_group(kiln__reader group, kiln__buffer *prefixes) {
  kiln__bytes mask = kiln__take_bytes(&group);
  kiln__bytes list = kiln__rest(kiln__take_list(&group));
  if (!kiln__same(kiln__take_digest(&group), hash_values(mask))) return false;
  kiln__append(prefixes, list.at, list.size);
  return true;
}

bool kiln__recall_prefixes(kiln__store *store, const char *folder, kiln__buffer *prefixes) {
  kiln__buffer blob = {0};
  bool is_found = kiln__store_get(store, KILN__BLOBS, name_of(store, folder), &blob);
  kiln__reader in = kiln__read(kiln__view(&blob));
  kiln__reader groups = kiln__take_list(&in);
  bool is_current = is_found && are_unchanged(kiln__take_list(&in));
  bool all_hold = is_current;
  while (is_current && kiln__more(&groups))
    all_hold &= recall_group(kiln__take_list(&groups), prefixes);
  kiln__buffer_free(&blob);
  return all_hold;
}

kiln__digest kiln__command_key(kiln__digest prefix, char **argv, const char *folder) {
  kiln__buffer parts = {0};
  kiln__put_digest(&parts, prefix);
  put_vector(&parts, argv);
  kiln__put_text(&parts, folder);
  return hash_and_free(&parts);
}

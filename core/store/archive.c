/* Writes, validates and unpacks result archives. An archive is validated whole before any file is
 * made. */
#include "store/archive.h"

#include "store/outputs.h"
#include "store/publish.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { DEPTH_MAX = 32, NODES_MAX = 100000 };

/* Whether the first `size` bytes are one file name, other than "", "." and "..". */
static bool is_name(const char *name, size_t size) {
  bool is_dots = size <= 2 && strspn(name, ".") >= size;
  return !is_dots && size <= NAME_MAX && strcspn(name, "/") >= size;
}

/* Whether a path is relative and stays below the folder where it starts. */
static bool is_inner_path(kiln__bytes path) {
  if (strlen(path.at) != path.size || path.size >= PATH_MAX) return false;
  for (const char *part = path.at;; part += strcspn(part, "/") + 1) {
    size_t size = strcspn(part, "/");
    if (!is_name(part, size)) return false;
    if (!part[size]) return true;
  }
}

static bool pack_node(void *archive, const char *path, const char *name);

static bool pack_file(kiln__buffer *archive, const char *path, const struct stat *info) {
  kiln__buffer content = {0};
  bool fits = (size_t)info->st_size + archive->size < KILN__ARCHIVE_MAX;
  bool ok = fits && kiln__read_file(path, &content);
  kiln__put_text(archive, info->st_mode & 0111 ? "x" : "f");
  kiln__put_bytes(archive, kiln__view(&content));
  kiln__buffer_free(&content);
  return ok;
}

static bool pack_node(void *archive, const char *path, const char *name) {
  struct stat info;
  if (lstat(path, &info) != 0) return false;
  size_t node = kiln__open_list(archive);
  bool ok = true;
  kiln__put_text(archive, name);
  if (S_ISDIR(info.st_mode)) {
    kiln__put_text(archive, "d");
    ok = kiln__each_in(path, pack_node, archive);
  } else {
    ok = S_ISREG(info.st_mode) && pack_file(archive, path, &info);
  }
  kiln__close_list(archive, node);
  return ok;
}

bool kiln__pack_archive(kiln__store *store, kiln__bytes record, kiln__buffer *archive) {
  kiln__entry entry;
  kiln__reader nodes;
  kiln__path folder;
  if (!kiln__entry_read(record, &entry) || entry.bytes >= KILN__ARCHIVE_MAX) return false;
  kiln__put_bytes(archive, record);
  kiln__entry_folder(store, entry.id, folder);
  if (!kiln__each_in(folder, pack_node, archive) || archive->failed) return false;
  /* Nothing is sent that the receiver would reject. */
  return kiln__read_archive(kiln__view(archive), entry.id.key, &entry, &nodes) &&
         kiln__outputs_match(store, &entry);
}

/* Validates a folder's nodes. `count` is the number of nodes seen so far in the whole archive. */
static bool check_nodes(kiln__reader nodes, int depth, size_t *count) {
  while (kiln__more(&nodes)) {
    kiln__reader node = kiln__take_list(&nodes);
    kiln__bytes name = kiln__take_bytes(&node);
    const char *kind = kiln__take_text(&node);
    ++*count;
    if (node.bad || *count > NODES_MAX || !is_inner_path(name) || strchr(name.at, '/'))
      return false;
    if (kiln__equal(kind, "d")) {
      if (depth == DEPTH_MAX || !check_nodes(node, depth + 1, count)) return false;
      continue;
    }
    kiln__take_bytes(&node);
    if (node.bad || !(kiln__equal(kind, "f") || kiln__equal(kind, "x"))) return false;
  }
  return !nodes.bad;
}

/* Validates a record's lists of manifests and outputs, which kiln__entry_read does not look
 * into. */
static bool check_lists(kiln__entry entry) {
  while (kiln__more(&entry.inputs)) kiln__take_digest(&entry.inputs);
  while (kiln__more(&entry.outputs)) {
    kiln__reader output = kiln__take_list(&entry.outputs);
    kiln__bytes name = kiln__take_bytes(&output);
    kiln__take_digest(&output);
    if (output.bad || kiln__more(&output) || !is_inner_path(name)) return false;
  }
  return !entry.inputs.bad && !entry.outputs.bad;
}

bool kiln__read_archive(kiln__bytes archive, kiln__digest key, kiln__entry *entry,
                        kiln__reader *nodes) {
  size_t count = 0;
  *nodes = kiln__read(archive);
  if (!kiln__entry_read(kiln__take_bytes(nodes), entry)) return false;
  if (!kiln__same(entry->id.key, key)) return false;
  if (entry->status != KILN__BUILT || entry->source == KILN__UNCACHED) return false;
  return check_lists(*entry) && check_nodes(*nodes, 0, &count);
}

static bool make_file(const char *path, mode_t mode, kiln__bytes content) {
  int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (fd < 0) return false;
  bool ok = kiln__write_all(fd, content);
  return close(fd) == 0 && ok;
}

static bool make_nodes(const char *folder, kiln__reader nodes) {
  for (kiln__path path; kiln__more(&nodes);) {
    kiln__reader node = kiln__take_list(&nodes);
    kiln__join(path, folder, kiln__take_text(&node));
    char kind = *kiln__take_text(&node);
    bool ok = kind == 'd' ? mkdir(path, 0700) == 0 && make_nodes(path, node)
                          : make_file(path, kind == 'x' ? 0700 : 0600, kiln__take_bytes(&node));
    if (!ok) return false;
  }
  return true;
}

/* Unpacks the nodes into the new folder `folder`, and publishes it. EEXIST means that the archive
 * has a name twice. */
static bool publish_from(kiln__store *store, kiln__entry *entry, kiln__reader nodes,
                         const char *folder) {
  bool is_made = mkdir(folder, 0700) == 0 && make_nodes(folder, nodes);
  if (!is_made && errno != EEXIST) return false;
  if (!is_made || !kiln__folder_matches(folder, entry->outputs)) {
    errno = EBADMSG;
    return false;
  }
  entry->bytes = kiln__make_read_only(store, folder) + entry->log.size;
  /* The sender's variant is not trusted. A blob is the exception: it has no manifests, chooses its
   * own variant, and is never loaded. */
  if (kiln__more(&entry->inputs)) entry->id.variant = kiln__variant_of(entry);
  return kiln__publish(store, entry, folder, (kiln__bytes){0});
}

bool kiln__publish_nodes(kiln__store *store, kiln__entry *entry, kiln__reader nodes) {
  kiln__path scratch, folder;
  kiln__hex name;
  if (!kiln__scratch(store, scratch)) return false;
  kiln__join(folder, scratch, kiln__to_hex(name, kiln__unique()));
  bool ok = publish_from(store, entry, nodes, folder);
  int error = errno;
  kiln__remove_tree(folder);
  errno = error;
  return ok;
}

bool kiln__unpack_archive(kiln__store *store, kiln__bytes archive, kiln__digest key) {
  kiln__entry entry;
  kiln__reader nodes;
  if (kiln__read_archive(archive, key, &entry, &nodes))
    return kiln__publish_nodes(store, &entry, nodes);
  errno = EBADMSG;
  return false;
}

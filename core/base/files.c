/* Wraps the file system calls so that callers need not handle short reads, EINTR or recursion. */
#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <unistd.h>

enum { CHUNK = 1 << 16 };

char *kiln__format(kiln__path path, const char *format, ...) {
  va_list args;
  va_start(args, format);
  if (vsnprintf(path, PATH_MAX, format, args) >= PATH_MAX) path[0] = '\0';
  va_end(args);
  return path;
}

char *kiln__join(kiln__path path, const char *folder, const char *name) {
  size_t folder_size = strlen(folder);
  size_t name_size = strlen(name);
  path[0] = '\0';
  if (folder_size + 1 + name_size >= PATH_MAX) return path;
  memcpy(path, folder, folder_size);
  path[folder_size] = '/';
  memcpy(path + folder_size + 1, name, name_size + 1);
  return path;
}

kiln__bytes kiln__parent(const char *path) {
  const char *slash = strrchr(path, '/');
  return (kiln__bytes){path, slash ? (size_t)(slash - path) : 0};
}

bool kiln__within(const char *path, const char *folder) {
  size_t size = strlen(folder);
  return strncmp(path, folder, size) == 0 && (path[size] == '/' || path[size] == '\0');
}

bool kiln__read_link(const char *link, kiln__path target) {
  ssize_t size = readlink(link, target, PATH_MAX - 1);
  target[size < 0 ? 0 : size] = '\0';
  return size >= 0;
}

int kiln__lift(int fd) {
  if (fd < 0 || fd > STDERR_FILENO) return fd;
  int lifted = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(fd);
  return lifted;
}

bool kiln__read_all(int fd, kiln__buffer *out) {
  for (;;) {
    char *room = kiln__reserve(out, CHUNK);
    ssize_t size = room ? TEMP_FAILURE_RETRY(read(fd, room, CHUNK)) : -1;
    if (size <= 0) return size == 0;
    out->size += (size_t)size;
  }
}

/* O_NONBLOCK keeps the open from waiting on a named pipe that may never get a writer. */
bool kiln__read_file(const char *path, kiln__buffer *out) {
  int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return false;
  bool ok = kiln__read_all(fd, out);
  close(fd);
  return ok;
}

kiln__bytes kiln__map_file(const char *path, int flags) {
  struct stat info;
  int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return kiln__text("");
  size_t size = fstat(fd, &info) == 0 ? (size_t)info.st_size : 0;
  void *at = mmap(NULL, size, PROT_READ, MAP_PRIVATE | flags, fd, 0);
  close(fd);
  return at == MAP_FAILED ? kiln__text("") : (kiln__bytes){at, size};
}

bool kiln__each_line(const char *path, kiln__line_visitor *visit, void *context) {
  kiln__buffer text = {0};
  bool is_read = kiln__read_file(path, &text);
  kiln__append(&text, "", 1);
  is_read &= !text.failed;
  char *rest = text.failed ? NULL : text.at;
  while (rest && rest[0] && visit(context, strsep(&rest, "\n"))) continue;
  kiln__buffer_free(&text);
  return is_read;
}

bool kiln__is_size_allowed(uint64_t size) {
  struct rlimit limit;
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 && size <= limit.rlim_cur;
}

bool kiln__write_all(int fd, kiln__bytes bytes) {
  for (size_t done = 0; done < bytes.size;) {
    ssize_t size = TEMP_FAILURE_RETRY(write(fd, bytes.at + done, bytes.size - done));
    if (size < 0) return false;
    done += (size_t)size;
  }
  return true;
}

bool kiln__write_file(const char *path, kiln__bytes bytes) {
  int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (fd < 0) return false;
  bool ok = kiln__write_all(fd, bytes);
  return close(fd) == 0 && ok;
}

/* Appends each name, with its NUL, to `names`, and its offset there to `starts`. scandir is not
 * used because the C library would allocate its result. Code loaded with RTLD_DEEPBIND bypasses the
 * host's allocator, and could not free that memory. */
static bool read_names(const char *folder, kiln__buffer *names, kiln__buffer *starts) {
  DIR *stream = opendir(folder);
  if (!stream) return false;
  for (;;) {
    errno = 0; /* Only errno tells an error from the end of the folder. */
    const struct dirent *entry = readdir(stream);
    if (!entry) break;
    if (kiln__equal(entry->d_name, ".") || kiln__equal(entry->d_name, "..")) continue;
    kiln__append(starts, &names->size, sizeof names->size);
    kiln__append(names, entry->d_name, strlen(entry->d_name) + 1);
  }
  int error = names->failed || starts->failed ? ENOMEM : errno;
  closedir(stream);
  errno = error;
  return !error;
}

static int in_byte_order(const void *a, const void *b, void *names) {
  return strcmp((char *)names + *(const size_t *)a, (char *)names + *(const size_t *)b);
}

bool kiln__each_in(const char *folder, kiln__visitor *visit, void *context) {
  kiln__buffer names = {0}, starts = {0};
  bool ok = read_names(folder, &names, &starts);
  size_t *start = (size_t *)starts.at;
  size_t count = starts.size / sizeof *start;
  if (ok && count) qsort_r(start, count, sizeof *start, in_byte_order, names.at);
  for (size_t i = 0; ok && i < count; i++) {
    kiln__path path;
    const char *name = names.at + start[i];
    ok = visit(context, kiln__join(path, folder, name), name);
  }
  kiln__buffer_free(&names);
  kiln__buffer_free(&starts);
  return ok;
}

bool kiln__make_folder(const char *path, mode_t mode) {
  if (mkdir(path, mode) != 0) return errno == EEXIST;
  chmod(path, mode);
  return true;
}

int kiln__open_or_create(const char *path, mode_t mode) {
  int fd = open(path, O_RDWR | O_CLOEXEC);
  if (fd < 0 && errno == ENOENT) {
    fd = open(path, O_RDWR | O_CLOEXEC | O_CREAT, mode & 0666);
    if (fd >= 0) fchmod(fd, mode & 0666);
  }
  return kiln__lift(fd);
}

bool kiln__make_parents(const char *path, mode_t mode) {
  if (!path[0]) return true;
  for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    kiln__path folder;
    kiln__format(folder, "%.*s", (int)(slash - path), path);
    if (access(folder, F_OK) != 0 && mkdir(folder, mode) != 0 && errno != EEXIST) return false;
  }
  return true;
}

static bool copy_file(const char *from, const char *to, mode_t mode) {
  int in = open(from, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (in < 0) return false;
  unlink(to); /* Overwriting in place would crash whoever has the old file loaded. */
  int out = open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (out < 0) {
    close(in);
    return false;
  }
  ssize_t size = 1;
  while (size > 0) size = TEMP_FAILURE_RETRY(sendfile(out, in, NULL, INT_MAX));
  close(in);
  if (close(out) == 0 && size == 0) return true;
  unlink(to);
  return false;
}

/* A file or folder that is being copied. The chain of `outer` folders reveals a cycle of links. */
typedef struct copying {
  const struct copying *outer;
  const atomic_bool *interrupted;
  const char *to;
  struct stat info;
} copying;

static bool fail_with(int error) {
  errno = error;
  return false;
}

static bool is_inside_itself(const copying *folder) {
  for (const copying *outer = folder->outer; outer; outer = outer->outer)
    if (outer->info.st_dev == folder->info.st_dev && outer->info.st_ino == folder->info.st_ino)
      return true;
  return false;
}

static bool copy_into(void *context, const char *path, const char *name);

static bool copy_node(const char *from, copying *node) {
  if (node->interrupted && *node->interrupted) return fail_with(ECANCELED);
  if (stat(from, &node->info) != 0) return false;
  mode_t mode = node->info.st_mode;
  if (S_ISREG(mode)) return copy_file(from, node->to, mode & S_IXUSR ? 0777 : 0666);
  if (!S_ISDIR(mode)) return fail_with(EINVAL); /* A device may have no end. */
  if (is_inside_itself(node)) return fail_with(ELOOP);
  if (mkdir(node->to, 0777) != 0 && errno != EEXIST) return false;
  return kiln__each_in(from, copy_into, node);
}

static bool copy_into(void *context, const char *path, const char *name) {
  const copying *folder = context;
  kiln__path to;
  copying child = {
      .outer = folder, .interrupted = folder->interrupted, .to = kiln__join(to, folder->to, name)};
  return copy_node(path, &child);
}

bool kiln__copy_tree_unless(const atomic_bool *interrupted, const char *from, const char *to) {
  return copy_node(from, &(copying){.interrupted = interrupted, .to = to});
}

bool kiln__copy_tree(const char *from, const char *to) {
  return kiln__copy_tree_unless(NULL, from, to);
}

/* The listing goes on after a failure, so that one busy file does not keep the rest on disk. */
static bool remove_child(void *context, const char *path, const char *name) {
  (void)context, (void)name;
  kiln__remove_tree(path);
  return true;
}

static bool remove_or_stop(void *context, const char *path, const char *name) {
  (void)context, (void)name;
  return kiln__remove_tree(path);
}

bool kiln__empty_folder(const char *path) {
  struct stat info;
  return lstat(path, &info) == 0 && S_ISDIR(info.st_mode) &&
         kiln__each_in(path, remove_or_stop, NULL);
}

bool kiln__remove_tree(const char *path) {
  struct stat info;
  if (lstat(path, &info) != 0) return errno == ENOENT;
  if (!S_ISDIR(info.st_mode)) return unlink(path) == 0 || errno == ENOENT;
  if ((info.st_mode & S_IRWXU) != S_IRWXU) chmod(path, S_IRWXU);
  bool is_removed = kiln__each_in(path, remove_child, NULL) && rmdir(path) == 0;
  return is_removed || errno == ENOENT;
}

mode_t kiln__umask(void) {
  mode_t mask = umask(0);
  umask(mask);
  return mask;
}

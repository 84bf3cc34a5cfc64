/* Reads a tracee through process_vm_readv and /proc. */
#include "tracer/tracee.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <unistd.h>

/* Marks the result uncacheable because the thread could not be read. A thread that was killed
 * meanwhile makes no call and does not count; ptrace no longer finds such a thread. */
static void report_hidden(const kiln__stop *at) {
  unsigned long message;
  if (ptrace(PTRACE_GETEVENTMSG, at->thread->pid, 0, &message) == 0)
    kiln__mark_uncacheable(at->recorder, "a program", "hid the paths it used");
}

/* Reads the thread's file "mem", and gives a bad address the errno that process_vm_readv does. */
static ssize_t read_through_procfs(pid_t pid, uint64_t address, void *room, size_t size) {
  kiln__path path;
  int fd = open(kiln__procfs_path(path, pid, "mem"), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return -1;
  ssize_t got = pread(fd, room, size, (off_t)address);
  int error = errno == EIO || errno == EINVAL ? EFAULT : errno;
  close(fd);
  errno = error;
  return got;
}

/* A sandbox may lack or refuse process_vm_readv. Linux refuses it too for a thread that
 * hides its memory, but then the file in /proc is closed as well. */
static ssize_t read_memory(pid_t pid, uint64_t address, void *room, size_t size) {
  static bool is_refused;
  if (!is_refused) {
    struct iovec local = {room, size}, remote = {(void *)address, size}; // NOLINT(*-int-to-ptr)
    ssize_t got = process_vm_readv(pid, &local, 1, &remote, 1, 0);
    if (got >= 0 || errno == EFAULT || errno == ESRCH) return got;
  }
  ssize_t got = read_through_procfs(pid, address, room, size);
  is_refused |= got > 0;
  return got;
}

/* A bad address (EFAULT) hides nothing, because the thread's own call will fail on it too. */
size_t kiln__peek_at(const kiln__stop *at, uint64_t address, void *room, size_t size) {
  ssize_t got = read_memory(at->thread->pid, address, room, size);
  if (got < 0 && errno != EFAULT) report_hidden(at);
  return got < 0 ? 0 : (size_t)got;
}

/* Most paths are short, so this reads small pieces. A piece never crosses a page, since the next
 * page may be unmapped. */
bool kiln__peek_path(const kiln__stop *at, uint64_t address, kiln__path path) {
  enum { PIECE = 512 };
  for (size_t size = 0; size + PIECE <= PATH_MAX;) {
    size_t got = kiln__peek_at(at, address + size, path + size, PIECE - (address + size) % PIECE);
    if (got == 0) return false;
    if (memchr(path + size, '\0', got)) return true;
    size += got;
  }
  kiln__mark_uncacheable(at->recorder, "a path", "is too long to follow");
  return false;
}

char *kiln__descriptor_link(const kiln__stop *at, int fd, kiln__path link) {
  kiln__path name;
  return kiln__procfs_path(link, at->thread->pid,
                           fd == AT_FDCWD ? "cwd" : kiln__format(name, "fd/%d", fd));
}

const char *kiln__absolute(const kiln__stop *at, int folder, const char *name, kiln__path room) {
  kiln__path link, base;
  if (name[0] == '/') return name;
  if (!kiln__read_link(kiln__descriptor_link(at, folder, link), base)) {
    /* If the working folder can be read, the descriptor is not hidden but merely closed. */
    bool is_closed =
        errno == ENOENT && kiln__read_link(kiln__descriptor_link(at, AT_FDCWD, link), base);
    if (!is_closed) report_hidden(at);
    return "";
  }
  if (!kiln__join(room, base, name)[0])
    kiln__mark_uncacheable(at->recorder, "a path", "is too long to follow");
  return room;
}

void kiln__each_mapping(const kiln__stop *at, kiln__mapping_visitor *visit) {
  kiln__path maps;
  kiln__procfs_path(maps, at->thread->pid, "maps");
  if (!kiln__procfs_mappings(maps, at->site, visit, (void *)at)) report_hidden(at);
}

#include "tracer/tracee.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <unistd.h>

/* One that has been killed meanwhile makes no call, and ptrace no longer finds it. */
static void doubt_hidden(const kiln__stop *at) {
  unsigned long message;
  if (ptrace(PTRACE_GETEVENTMSG, at->thread->pid, 0, &message) == 0)
    kiln__mark_uncacheable(at->recorder, "a program", "hid the paths it used");
}

/* A bad address fails the call too, and so matters no more. */
size_t kiln__peek_at(const kiln__stop *at, uint64_t address, void *room, size_t size) {
  struct iovec local = {room, size}, remote = {(void *)address, size}; // NOLINT(*-int-to-ptr)
  ssize_t got = process_vm_readv(at->thread->pid, &local, 1, &remote, 1, 0);
  if (got < 0 && errno != EFAULT) doubt_hidden(at);
  return got < 0 ? 0 : (size_t)got;
}

/* Reads in short pieces that never cross a page, as most paths are short. */
bool kiln__peek_path(const kiln__stop *at, uint64_t address, kiln__path path) {
  enum { PIECE = 512 };
  for (size_t size = 0, got; size + PIECE <= PATH_MAX; size += got) {
    got = kiln__peek_at(at, address + size, path + size, PIECE - (address + size) % PIECE);
    if (got == 0 || memchr(path + size, '\0', got)) return got > 0;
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
    bool is_closed =
        errno == ENOENT && kiln__read_link(kiln__descriptor_link(at, AT_FDCWD, link), base);
    if (!is_closed) doubt_hidden(at);
    return "";
  }
  if (!kiln__join(room, base, name)[0])
    kiln__mark_uncacheable(at->recorder, "a path", "is too long to follow");
  return room;
}

void kiln__each_mapping(const kiln__stop *at, kiln__mapping_visitor *visit) {
  kiln__path maps;
  kiln__procfs_path(maps, at->thread->pid, "maps");
  if (!kiln__procfs_mappings(maps, at->site, visit, (void *)at)) doubt_hidden(at);
}

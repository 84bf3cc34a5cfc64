/* Decodes socket addresses. Netlink, and Unix sockets among a step's own processes, are allowed. */
#include "tracer/sockets.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/xattr.h>

typedef struct {
  sa_family_t family;
  const char *path; /* the path of a Unix socket, or "" */
  kiln__path room;
} endpoint;

static void peek_endpoint(const kiln__stop *at, uint64_t address, uint64_t size, endpoint *found) {
  union {
    struct sockaddr_un address;
    char with_nul[sizeof(struct sockaddr_un) + 1];
  } raw = {.with_nul = {0}};
  if (size > sizeof raw.address) size = sizeof raw.address;
  if (address) kiln__peek_at(at, address, &raw, size);
  const char *name = raw.with_nul + offsetof(struct sockaddr_un, sun_path);
  found->family = raw.address.sun_family;
  found->path = "";
  if (found->family != AF_UNIX || !name[0]) return;
  found->path = name[0] == '/' ? kiln__format(found->room, "%s", name)
                               : kiln__absolute(at, AT_FDCWD, name, found->room);
}

/* Netlink talks only to the kernel, and the C library uses it to list network interfaces. */
void kiln__note_address(const kiln__stop *at, uint64_t address, uint64_t size) {
  endpoint to;
  peek_endpoint(at, address, size, &to);
  if (to.path[0])
    kiln__note(at->recorder, at->thread->pid, to.path, KILN__CONNECTS);
  else if (to.family != AF_UNSPEC && to.family != AF_NETLINK)
    kiln__mark_uncacheable(at->recorder, "a step", "connected to a service");
}

void kiln__note_messages(const kiln__stop *at, uint64_t address, uint64_t count) {
  for (uint64_t i = 0; i < count && i < IOV_MAX; i++) {
    struct msghdr message = {0};
    kiln__peek_at(at, address + i * sizeof(struct mmsghdr), &message, sizeof message);
    kiln__note_address(at, (uintptr_t)message.msg_name, message.msg_namelen);
  }
}

/* The tables of sockets in /proc, and how many fields come before the inode in their rows. */
static const struct {
  const char *protocol, *table;
  int fields;
} TABLES[] = {{"UNIX", "net/unix", 6}, {"TCP", "net/tcp", 9}, {"TCP", "net/tcp6", 9}};

typedef struct {
  int fields;
  ino_t inode;
  bool is_listed;
} socket_search;

static bool try_row(void *context, char *row) {
  socket_search *search = context;
  for (int i = 0; i < search->fields; i++) {
    row += strspn(row, " ");
    row += strcspn(row, " ");
  }
  search->is_listed = strtoull(row, NULL, 10) == search->inode;
  return !search->is_listed;
}

static bool is_in_table(const kiln__stop *at, const char *link, const char *protocol) {
  kiln__path table;
  struct stat info;
  if (stat(link, &info) != 0 || !S_ISSOCK(info.st_mode) || !info.st_ino) return false;
  for (size_t i = 0; i < KILN__COUNT(TABLES); i++) {
    if (!kiln__equal(TABLES[i].protocol, protocol)) continue;
    socket_search search = {.fields = TABLES[i].fields, .inode = info.st_ino};
    kiln__each_line(kiln__procfs_path(table, at->thread->pid, TABLES[i].table), try_row, &search);
    if (search.is_listed) return true;
  }
  return false;
}

/* Whether the kernel's name for the socket's protocol, such as "UDPv6", starts with `prefix`.
 * gVisor has no such names. */
static bool has_protocol(const kiln__stop *at, int fd, const char *prefix) {
  kiln__path link;
  char name[32] = "";
  kiln__descriptor_link(at, fd, link);
  if (getxattr(link, "system.sockprotoname", name, sizeof name - 1) < 0)
    return is_in_table(at, link, prefix);
  return kiln__starts(name, prefix);
}

static void report_server(const kiln__stop *at) {
  kiln__mark_uncacheable(at->recorder, "a step", "acted as a server");
}

static bool is_in_store(const kiln__stop *at, const char *path) {
  kiln__path folder, real;
  kiln__bytes parent = kiln__parent(path);
  return realpath(kiln__format(folder, "%.*s", (int)parent.size, parent.at), real) &&
         kiln__within(real, at->recorder->before.store->root);
}

/* Libraries bind a socket only to learn whether IPv6 works, so a TCP server is recognised later,
 * when it accepts. A datagram socket is reported now, because it can receive by a plain read, which
 * the tracer does not see. */
void kiln__note_bind(const kiln__stop *at, int fd, uint64_t address, uint64_t size) {
  endpoint own;
  peek_endpoint(at, address, size, &own);
  if (own.path[0]) kiln__note(at->recorder, at->thread->pid, own.path, KILN__CREATES);
  if (own.family == AF_UNIX)
    at->outcome->has_public_socket |= !is_in_store(at, own.path);
  else if (own.family != AF_NETLINK && !has_protocol(at, fd, "TCP"))
    report_server(at);
}

void kiln__note_receive(const kiln__stop *at, int fd) {
  if (has_protocol(at, fd, "UNIX")) {
    if (at->outcome->has_public_socket) report_server(at);
  } else if (!has_protocol(at, fd, "NETLINK")) {
    report_server(at);
  }
}

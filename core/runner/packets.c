/* Wraps sendmsg and recvmsg with SCM_RIGHTS. */
#include "runner/packets.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
  _Alignas(struct cmsghdr) char bytes[CMSG_SPACE(KILN__PACKET_FDS_MAX * sizeof(int))];
} control_room;

bool kiln__send_packet(int socket, kiln__bytes body, const int *fds, size_t count) {
  control_room control = {0};
  struct iovec data = {(void *)body.at, body.size};
  struct msghdr header = {.msg_iov = &data, .msg_iovlen = 1};
  if (count) {
    header.msg_control = control.bytes;
    header.msg_controllen = CMSG_SPACE(count * sizeof(int));
    struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(count * sizeof(int)),
                               .cmsg_level = SOL_SOCKET,
                               .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), fds, count * sizeof(int));
  }
  return sendmsg(socket, &header, MSG_NOSIGNAL) == (ssize_t)body.size;
}

int kiln__receive_packet(int socket, void *body, size_t size, int fds[KILN__PACKET_FDS_MAX]) {
  control_room control = {0};
  struct iovec data = {body, size};
  struct msghdr header = {.msg_iov = &data,
                          .msg_iovlen = 1,
                          .msg_control = control.bytes,
                          .msg_controllen = CMSG_LEN(KILN__PACKET_FDS_MAX * sizeof(int))};
  ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &header, MSG_CMSG_CLOEXEC));
  if (received != (ssize_t)size || (header.msg_flags & MSG_CTRUNC)) return -1;
  struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
  if (!rights) return 0;
  size_t count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
  memcpy(fds, CMSG_DATA(rights), count * sizeof(int));
  return (int)count;
}

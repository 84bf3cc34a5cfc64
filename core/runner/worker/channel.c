#include "runner/worker/channel.h"

#include <errno.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TICK_MILLISECONDS = 50, PARTING_MILLISECONDS = 500 };

/* One byte, and a call's two descriptors. */
typedef struct {
  struct msghdr header;
  struct iovec body;
  char byte;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(kiln__call))];
} envelope;

static struct msghdr *prepare(envelope *mail) {
  *mail = (envelope){.body = {&mail->byte, 1}};
  mail->header = (struct msghdr){.msg_iov = &mail->body,
                                 .msg_iovlen = 1,
                                 .msg_control = mail->control,
                                 .msg_controllen = sizeof mail->control};
  return &mail->header;
}

static bool send_call(int line, kiln__call call) {
  envelope mail;
  struct cmsghdr *rights = CMSG_FIRSTHDR(prepare(&mail));
  *rights = (struct cmsghdr){
      .cmsg_len = CMSG_LEN(sizeof call), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  memcpy(CMSG_DATA(rights), &call, sizeof call);
  return sendmsg(line, &mail.header, MSG_NOSIGNAL) == 1;
}

static bool read_memo(int digest_cache, kiln__buffer *text) {
  return lseek(digest_cache, 0, SEEK_SET) == 0 && kiln__read_all(digest_cache, text);
}

bool kiln__accept_call(int line, kiln__call *call, kiln__buffer *question) {
  envelope mail;
  if (TEMP_FAILURE_RETRY(recvmsg(line, prepare(&mail), MSG_CMSG_CLOEXEC)) != 1) return false;
  struct cmsghdr *rights = CMSG_FIRSTHDR(&mail.header);
  if (!rights || rights->cmsg_len != CMSG_LEN(sizeof *call)) return false;
  memcpy(call, CMSG_DATA(rights), sizeof *call);
  return read_memo(call->digest_cache, question) && ftruncate(call->digest_cache, 0) == 0 &&
         lseek(call->digest_cache, 0, SEEK_SET) == 0;
}

void kiln__end_call(kiln__call call, const kiln__reply *reply) {
  kiln__buffer out = {0};
  kiln__put_number(&out, reply->outcome.untraceable);
  kiln__put_number(&out, reply->outcome.resists_tracing);
  kiln__put_number(&out, reply->outcome.error);
  kiln__put_number(&out, reply->outcome.status);
  kiln__put_number(&out, reply->outcome.signal);
  kiln__put_number(&out, reply->outcome.crash);
  kiln__put_number(&out, reply->outcome.shortage);
  kiln__put_number(&out, reply->outcome.is_short_elsewhere);
  kiln__put_number(&out, (double)reply->outcome.memory);
  kiln__put_text(&out, reply->fault);
  kiln__put_text(&out, reply->uncacheable_reason);
  kiln__put_bytes(&out, reply->manifest);
  kiln__put_bytes(&out, reply->log);
  if (kiln__write_all(call.digest_cache, kiln__view(&out))) send(call.socket, "", 1, MSG_NOSIGNAL);
  kiln__buffer_free(&out);
  close(call.digest_cache);
  close(call.socket);
}

static bool read_reply(kiln__bytes text, kiln__reply *reply) {
  kiln__reader in = kiln__read(text);
  reply->outcome.untraceable = kiln__take_count(&in);
  reply->outcome.resists_tracing = kiln__take_count(&in);
  reply->outcome.error = (int)kiln__take_count(&in);
  reply->outcome.status = (int)kiln__take_count(&in);
  reply->outcome.signal = (int)kiln__take_count(&in);
  reply->outcome.crash = (int)kiln__take_count(&in);
  reply->outcome.shortage = (int)kiln__take_count(&in);
  reply->outcome.is_short_elsewhere = kiln__take_count(&in);
  reply->outcome.memory = kiln__take_count(&in);
  reply->fault = kiln__take_text(&in);
  reply->uncacheable_reason = kiln__take_text(&in);
  reply->manifest = kiln__take_bytes(&in);
  reply->log = kiln__take_bytes(&in);
  return !in.bad;
}

static bool await_reply(int socket, const kiln__progress *progress) {
  struct pollfd waiting = {socket, POLLIN, 0};
  char byte;
  while (poll(&waiting, 1, TICK_MILLISECONDS) <= 0) {
    if (!progress->interrupted) continue;
    shutdown(socket, SHUT_WR);
    if (poll(&waiting, 1, PARTING_MILLISECONDS) <= 0) return false;
  }
  return read(socket, &byte, 1) == 1;
}

bool kiln__call_keeper(int line, kiln__bytes question, const kiln__progress *progress,
                       kiln__buffer *room, kiln__reply *reply) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return false;
  kiln__call call = {memfd_create("kiln-call", MFD_CLOEXEC), ends[1]};
  bool ok = call.digest_cache >= 0 && kiln__write_all(call.digest_cache, question) &&
            send_call(line, call);
  close(ends[1]);
  ok = ok && await_reply(ends[0], progress) && read_memo(call.digest_cache, room) &&
       read_reply(kiln__view(room), reply);
  close(ends[0]);
  if (call.digest_cache >= 0) close(call.digest_cache);
  return ok;
}

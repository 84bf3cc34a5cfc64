/* Both ends of the channel to a supervisor: the messages, and the passing of descriptors. */
#include "runner/worker/channel.h"

#include "base/named_fields.h"
#include "runner/packets.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
  TICK_MILLISECONDS = 50,
  CANCEL_MILLISECONDS = 500, /* how long to wait for the reply to a cancelled call */
};

/* ---- The messages ---- */

static void write_request(kiln__buffer *out, const kiln__call_request *request) {
  size_t start = kiln__open_message(out);
  kiln__put_bytes(kiln__put_field(out, "job"), request->job);
  kiln__put_list(kiln__put_field(out, "worker"), request->worker);
  kiln__put_list(kiln__put_field(out, "preloads"), request->preloads);
  kiln__put_boolean(kiln__put_field(out, "traced"), request->traced);
  kiln__put_list(kiln__put_field(out, "arguments"), request->arguments);
  kiln__close_list(out, start);
}

bool kiln__call_request_read(kiln__bytes message, kiln__call_request *request) {
  kiln__fields in = kiln__read_fields(message);
  request->job = kiln__take_bytes(kiln__field(&in, "job"));
  request->worker = kiln__take_list(kiln__field(&in, "worker"));
  request->preloads = kiln__take_list(kiln__field(&in, "preloads"));
  request->traced = kiln__flag(&in, "traced");
  request->arguments = kiln__take_list(kiln__field(&in, "arguments"));
  return !in.cursor.bad;
}

static void write_reply(kiln__buffer *out, const kiln__call_reply *reply) {
  const kiln__outcome *outcome = &reply->outcome;
  size_t start = kiln__open_message(out);
  kiln__put_boolean(kiln__put_field(out, "untraceable"), outcome->untraceable);
  kiln__put_boolean(kiln__put_field(out, "resists_tracing"), outcome->resists_tracing);
  kiln__put_boolean(kiln__put_field(out, "is_short_elsewhere"), outcome->is_short_elsewhere);
  kiln__put_number(kiln__put_field(out, "error"), outcome->error);
  kiln__put_number(kiln__put_field(out, "status"), outcome->status);
  kiln__put_number(kiln__put_field(out, "signal"), outcome->signal);
  kiln__put_number(kiln__put_field(out, "crash"), outcome->crash);
  kiln__put_number(kiln__put_field(out, "shortage"), outcome->shortage);
  kiln__put_number(kiln__put_field(out, "memory"), (double)outcome->memory);
  kiln__put_text(kiln__put_field(out, "fault"), reply->fault);
  kiln__put_text(kiln__put_field(out, "uncacheable_reason"), reply->uncacheable_reason);
  kiln__put_boolean(kiln__put_field(out, "has_report"), reply->has_report);
  kiln__put_text(kiln__put_field(out, "report_gap"), reply->report_gap);
  kiln__put_bytes(kiln__put_field(out, "manifest"), reply->manifest);
  kiln__put_bytes(kiln__put_field(out, "log"), reply->log);
  kiln__close_list(out, start);
}

static bool read_reply(kiln__bytes message, kiln__call_reply *reply) {
  kiln__fields in = kiln__read_fields(message);
  kiln__outcome *outcome = &reply->outcome;
  outcome->untraceable = kiln__flag(&in, "untraceable");
  outcome->resists_tracing = kiln__flag(&in, "resists_tracing");
  outcome->is_short_elsewhere = kiln__flag(&in, "is_short_elsewhere");
  outcome->error = (int)kiln__take_count(kiln__field(&in, "error"));
  outcome->status = (int)kiln__take_count(kiln__field(&in, "status"));
  outcome->signal = (int)kiln__take_count(kiln__field(&in, "signal"));
  outcome->crash = (int)kiln__take_count(kiln__field(&in, "crash"));
  outcome->shortage = (int)kiln__take_count(kiln__field(&in, "shortage"));
  outcome->memory = kiln__take_count(kiln__field(&in, "memory"));
  reply->fault = kiln__take_text(kiln__field(&in, "fault"));
  reply->uncacheable_reason = kiln__take_text(kiln__field(&in, "uncacheable_reason"));
  reply->has_report = kiln__flag(&in, "has_report");
  reply->report_gap = kiln__take_text(kiln__field(&in, "report_gap"));
  reply->manifest = kiln__take_bytes(kiln__field(&in, "manifest"));
  reply->log = kiln__take_bytes(kiln__field(&in, "log"));
  return !in.cursor.bad;
}

/* ---- The descriptors ---- */

/* Descriptors must come with at least one byte of data. */
static bool send_fds(int channel, kiln__call_fds fds) {
  const int list[] = {fds.memfd, fds.socket};
  return kiln__send_packet(channel, (kiln__bytes){"", 1}, list, KILN__COUNT(list));
}

static bool receive_fds(int channel, kiln__call_fds *fds) {
  char byte;
  int list[KILN__PACKET_FDS_MAX];
  if (kiln__receive_packet(channel, &byte, 1, list) != 2) return false;
  *fds = (kiln__call_fds){.memfd = list[0], .socket = list[1]};
  return true;
}

static bool read_memfd(int memfd, kiln__buffer *content) {
  return lseek(memfd, 0, SEEK_SET) == 0 && kiln__read_all(memfd, content);
}

/* ---- The supervisor's end ---- */

bool kiln__accept_call(int channel, kiln__call_fds *fds, kiln__buffer *message) {
  if (!receive_fds(channel, fds) || !read_memfd(fds->memfd, message)) return false;
  return ftruncate(fds->memfd, 0) == 0 && lseek(fds->memfd, 0, SEEK_SET) == 0;
}

void kiln__reply_to_call(kiln__call_fds fds, const kiln__call_reply *reply) {
  kiln__buffer message = {0};
  write_reply(&message, reply);
  if (kiln__write_all(fds.memfd, kiln__view(&message))) send(fds.socket, "", 1, MSG_NOSIGNAL);
  kiln__buffer_free(&message);
  close(fds.memfd);
  close(fds.socket);
}

/* ---- The job process's end ---- */

static bool send_request(int channel, kiln__call_fds fds, const kiln__call_request *request) {
  kiln__buffer message = {0};
  write_request(&message, request);
  bool is_written = !message.failed && kiln__write_all(fds.memfd, kiln__view(&message));
  kiln__buffer_free(&message);
  return is_written && send_fds(channel, fds);
}

static bool await_reply(int socket, const kiln__progress *progress) {
  struct pollfd waiting = {socket, POLLIN, 0};
  char byte;
  while (poll(&waiting, 1, TICK_MILLISECONDS) <= 0) {
    if (!progress->interrupted) continue;
    shutdown(socket, SHUT_WR);
    if (poll(&waiting, 1, CANCEL_MILLISECONDS) <= 0) return false;
  }
  return read(socket, &byte, 1) == 1;
}

bool kiln__call_supervisor(int channel, const kiln__call_request *request,
                           const kiln__progress *progress, kiln__buffer *room,
                           kiln__call_reply *reply) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return false;
  int our_socket = ends[0];
  kiln__call_fds fds = {.memfd = memfd_create("kiln-call", MFD_CLOEXEC), .socket = ends[1]};
  bool is_sent = fds.memfd >= 0 && send_request(channel, fds, request);
  close(fds.socket);
  bool ok = is_sent && await_reply(our_socket, progress) && read_memfd(fds.memfd, room) &&
            read_reply(kiln__view(room), reply);
  close(our_socket);
  if (fds.memfd >= 0) close(fds.memfd);
  return ok;
}

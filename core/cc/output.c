/* Makes the channels, and copies from them. */
#include "cc/output.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

enum { CHUNK = 64 << 10, COPY_MAX = 256 << 20 };
enum { PIPE_MAX = 1 << 20 }; /* By default, Linux lets no pipe hold more than this. */

bool kiln__is_output_merged(void) {
  struct stat output, errors;
  return fstat(STDOUT_FILENO, &output) == 0 && fstat(STDERR_FILENO, &errors) == 0 &&
         output.st_dev == errors.st_dev && output.st_ino == errors.st_ino;
}

/* The pseudo-terminal passes bytes on unchanged, because the real one will process them. */
static bool open_terminal(int like, int ends[2]) {
  struct termios mode;
  struct winsize size = {0};
  ends[0] = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  if (ends[0] < 0 || unlockpt(ends[0]) != 0 || tcgetattr(like, &mode) != 0) return false;
  ends[1] = open(ptsname(ends[0]), O_RDWR | O_NOCTTY | O_CLOEXEC);
  if (ends[1] < 0) return false;
  mode.c_oflag &= ~(tcflag_t)OPOST;
  ioctl(like, TIOCGWINSZ, &size);
  return tcsetattr(ends[1], TCSANOW, &mode) == 0 && ioctl(ends[1], TIOCSWINSZ, &size) == 0;
}

static bool open_channel(kiln__output *output, int channel) {
  int ends[2];
  int fd = channel + 1;
  if (!(isatty(fd) ? open_terminal(fd, ends) : pipe2(ends, O_CLOEXEC) == 0)) return false;
  output->readers[channel] = ends[0];
  output->streams[channel] = ends[1];
  return fcntl(ends[0], F_SETFL, O_NONBLOCK) == 0;
}

bool kiln__output_open(kiln__output *output) {
  pthread_mutex_init(&output->lock, NULL);
  if (!open_channel(output, 0)) return false;
  if (!kiln__is_output_merged()) return open_channel(output, 1);
  output->readers[1] = -1;
  output->streams[1] = fcntl(output->streams[0], F_DUPFD_CLOEXEC, 0);
  return output->streams[1] >= 0;
}

void kiln__output_close_streams(kiln__output *output) {
  for (int i = 0; i < KILN__CHANNELS_MAX; i++) close(output->streams[i]);
}

/* The caller may have left a stream in non-blocking mode. */
static bool print(int fd, kiln__bytes bytes) {
  while (bytes.size) {
    ssize_t size = write(fd, bytes.at, bytes.size);
    if (size < 0 && errno != EAGAIN && errno != EINTR) return false;
    if (size < 0) poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
    if (size > 0) bytes = (kiln__bytes){bytes.at + size, bytes.size - (size_t)size};
  }
  return true;
}

static void keep(kiln__output *output, int fd, kiln__bytes bytes) {
  output->copy.failed |= output->copy.size > COPY_MAX;
  size_t chunk = kiln__open_list(&output->copy);
  kiln__put_number(&output->copy, fd);
  kiln__put_bytes(&output->copy, bytes);
  kiln__close_list(&output->copy, chunk);
}

/* Returns the bytes without those at their start that have been passed on before. */
static kiln__bytes without_repeated(kiln__bytes bytes, kiln__bytes *repeated) {
  size_t same = 0;
  while (same < bytes.size && same < repeated->size && bytes.at[same] == repeated->at[same]) same++;
  if (same) *repeated = (kiln__bytes){repeated->at + same, repeated->size - same};
  if (same < bytes.size) repeated->size = 0;
  return (kiln__bytes){bytes.at + same, bytes.size - same};
}

/* Passes on all that a channel holds. If that fails the channel is closed, so that the command's
 * next write fails too. */
static void drain(kiln__output *output, int channel) {
  static char room[CHUNK];
  int *reader = &output->readers[channel];
  for (size_t total = 0; *reader >= 0 && total <= PIPE_MAX;) {
    ssize_t size = TEMP_FAILURE_RETRY(read(*reader, room, sizeof room));
    if (size < 0 && errno == EAGAIN) return;
    kiln__bytes bytes = {room, size > 0 ? (size_t)size : 0};
    total += bytes.size;
    if (bytes.size) keep(output, channel + 1, bytes);
    kiln__bytes fresh = without_repeated(bytes, &output->repeated[channel]);
    if (bytes.size && (output->is_held || print(channel + 1, fresh))) continue;
    if (bytes.size) output->error = errno;
    close(*reader);
    *reader = -1;
  }
}

bool kiln__output_relay(kiln__output *output, double seconds) {
  struct pollfd sources[KILN__CHANNELS_MAX];
  pthread_mutex_lock(&output->lock);
  for (int i = 0; i < KILN__CHANNELS_MAX; i++)
    sources[i] = (struct pollfd){.fd = output->readers[i], .events = POLLIN};
  pthread_mutex_unlock(&output->lock);
  poll(sources, KILN__CHANNELS_MAX, (int)(seconds * 1000));
  pthread_mutex_lock(&output->lock);
  for (int i = 0; i < KILN__CHANNELS_MAX; i++) drain(output, i);
  bool goes_on = output->readers[0] >= 0 || output->readers[1] >= 0;
  pthread_mutex_unlock(&output->lock);
  return goes_on;
}

void kiln__output_join(const kiln__output *output, kiln__buffer printed[KILN__CHANNELS_MAX]) {
  for (kiln__reader copy = kiln__read(kiln__view(&output->copy)); kiln__more(&copy);) {
    kiln__reader chunk = kiln__take_list(&copy);
    int channel = kiln__take_count(&chunk) == STDOUT_FILENO ? 0 : 1;
    kiln__bytes bytes = kiln__take_bytes(&chunk);
    kiln__append(&printed[channel], bytes.at, bytes.size);
  }
}

void kiln__output_rewind(kiln__output *output) {
  static kiln__buffer printed[KILN__CHANNELS_MAX];
  kiln__output_relay(output, 0);
  pthread_mutex_lock(&output->lock);
  kiln__output_join(output, printed);
  for (int i = 0; i < KILN__CHANNELS_MAX; i++) output->repeated[i] = kiln__view(&printed[i]);
  pthread_mutex_unlock(&output->lock);
}

bool kiln__output_replay(kiln__reader copy) {
  while (kiln__more(&copy)) {
    kiln__reader chunk = kiln__take_list(&copy);
    int fd = kiln__take_count(&chunk) == STDOUT_FILENO ? STDOUT_FILENO : STDERR_FILENO;
    if (!print(fd, kiln__take_bytes(&chunk))) return false;
  }
  return true;
}

int kiln__status_after_output(int status, int error) {
  if (!error || status != 0) return status;
  if (error == EPIPE) return W_EXITCODE(0, SIGPIPE);
  fprintf(stderr, "kiln-cc: cannot pass on the command's output: %s\n", strerror(error));
  return W_EXITCODE(EXIT_FAILURE, 0);
}

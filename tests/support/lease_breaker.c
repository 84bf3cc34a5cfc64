/* Preloaded, this opens "file" for writing whenever a lease has just been taken, and makes the file
 * "broken" if that met the lease. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

int fcntl(int fd, int command, ...) {
  va_list rest;
  va_start(rest, command);
  long argument = va_arg(rest, long);
  va_end(rest);
  int result = (int)syscall(SYS_fcntl, fd, command, argument);
  if (result != 0 || command != F_SETLEASE || (int)argument != F_RDLCK) return result;
  int writer = open("file", O_WRONLY | O_NONBLOCK);
  if (writer < 0 && errno == EWOULDBLOCK) writer = creat("broken", 0600);
  close(writer);
  return 0;
}

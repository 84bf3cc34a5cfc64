#include "watch/family.h"

#include "base/files.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* A file about a process's first thread, as text that lies in `room`. Empty if it has gone. */
static char *read_about(pid_t pid, const char *name, kiln__buffer *room) {
  kiln__path path;
  room->size = 0;
  kiln__read_file(kiln__format(path, "/proc/%d/task/%d/%s", pid, pid, name), room);
  kiln__append(room, "", 1);
  return room->failed ? "" : room->at;
}

static pid_t take_pid(char **list) {
  return (pid_t)strtol(*list, list, 10);
}

/* Under another PID namespace's /proc, the list may name anything. */
static bool end_child(pid_t pid) {
  pid_t reaped = waitpid(pid, NULL, WNOHANG);
  if (reaped != 0) return reaped == pid;
  return kill(pid, SIGKILL) == 0 && TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0)) == pid;
}

void kiln__end_children(bool (*is_spared)(pid_t)) {
  kiln__buffer room = {0};
  for (bool ended_one = true; ended_one;) {
    ended_one = false;
    char *children = read_about(getpid(), "children", &room);
    for (pid_t pid; (pid = take_pid(&children)) > 0;)
      ended_one |= !is_spared(pid) && end_child(pid);
  }
  kiln__buffer_free(&room);
}

static bool is_stopped(pid_t pid) {
  kiln__buffer room = {0};
  const char *after_name = strrchr(read_about(pid, "stat", &room), ')');
  bool stopped = after_name && kiln__starts(after_name, ") T");
  kiln__buffer_free(&room);
  return stopped;
}

pid_t kiln__parent_of(pid_t pid) {
  kiln__buffer room = {0};
  char *after_name = strrchr(read_about(pid, "stat", &room), ')');
  pid_t parent = after_name ? take_pid(&(char *){after_name + strlen(") S")}) : 0;
  kiln__buffer_free(&room);
  return parent;
}

bool kiln__has_stopped_descendant(pid_t pid) {
  kiln__buffer room = {0};
  char *children = read_about(pid, "children", &room);
  bool found = false;
  for (pid_t child; !found && (child = take_pid(&children)) > 0;)
    found = is_stopped(child) || kiln__has_stopped_descendant(child);
  kiln__buffer_free(&room);
  return found;
}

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

bool kiln__is_in_charge_of(pid_t pid) {
  return waitid(P_PID, (id_t)pid, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

static pid_t pid_after(char *status, const char *label) {
  char *line = strstr(status, label);
  return line ? take_pid(&(char *){line + strlen(label)}) : 0;
}

pid_t kiln__maker_of(pid_t pid) {
  kiln__buffer room = {0};
  char *status = read_about(pid, "status", &room);
  pid_t maker = pid_after(status, "\nTgid:");
  if (maker == pid) maker = pid_after(status, "\nPPid:");
  kiln__buffer_free(&room);
  return maker;
}

static bool kill_children_of(void *context, const char *thread, const char *name) {
  kiln__buffer room = {0};
  kiln__path path;
  (void)context, (void)name;
  kiln__read_file(kiln__join(path, thread, "children"), &room);
  kiln__append(&room, "", 1);
  char *children = room.failed ? "" : room.at;
  for (pid_t child; (child = take_pid(&children)) > 0;) kiln__kill_tree(child);
  kiln__buffer_free(&room);
  return true;
}

static bool is_own_proc(void) {
  kiln__path self;
  return kiln__read_link("/proc/self", self) && take_pid(&(char *){self}) == getpid();
}

/* Stopped first, so that it neither makes more children nor reaps those that are listed. */
void kiln__kill_tree(pid_t pid) {
  kiln__path threads;
  if (kill(pid, SIGSTOP) == 0 && is_own_proc())
    kiln__each_in(kiln__format(threads, "/proc/%d/task", pid), kill_children_of, NULL);
  kill(pid, SIGKILL);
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

/* Walks /proc/PID/task/TID/children, or searches all of /proc where a kernel has no such lists. */
#include "tracer/descendants.h"

#include "base/procfs.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* Reads a file in a thread's /proc folder into `room`. The text is empty if the thread is gone. */
static char *read_thread_file(const char *thread, const char *name, kiln__buffer *room) {
  kiln__path path;
  room->size = 0;
  kiln__read_file(kiln__join(path, thread, name), room);
  kiln__append(room, "", 1);
  return room->failed ? "" : room->at;
}

static char *first_thread(kiln__path path, pid_t pid) {
  pid_t number = kiln__procfs_number(pid);
  return kiln__format(path, "/proc/%d/task/%d", number, number);
}

typedef struct {
  long parent;
  kiln__buffer *list;
} family;

static bool add_if_child(void *context, const char *path, const char *name) {
  const family *sought = context;
  pid_t number = (pid_t)strtol(name, NULL, 10);
  (void)path;
  if (number <= 0 || kiln__procfs_parent(number) != sought->parent) return true;
  kiln__append(sought->list, name, strlen(name));
  kiln__append(sought->list, " ", 1);
  return true;
}

/* Lists the numbers of a thread's children in `room`. A search finds those of its whole process. */
static char *read_children(const char *thread, kiln__buffer *room) {
  kiln__path status;
  if (access("/proc/thread-self/children", R_OK) == 0)
    return read_thread_file(thread, "children", room);
  family sought = {kiln__procfs_field(kiln__join(status, thread, "status"), "Tgid"), room};
  room->size = 0;
  if (sought.parent) kiln__each_in("/proc", add_if_child, &sought);
  kiln__append(room, "", 1);
  return room->failed ? "" : room->at;
}

/* Returns the pid of the next child in a list that still exists, or 0 at the end of the list. */
static pid_t take_child(char **list) {
  for (long number; (number = strtol(*list, list, 10)) > 0;) {
    pid_t pid = kiln__procfs_pid((pid_t)number);
    if (pid) return pid;
  }
  return 0;
}

/* Kills a child if it still runs, and returns whether it was reaped. */
static bool end_child(pid_t pid) {
  pid_t reaped = waitpid(pid, NULL, WNOHANG);
  if (reaped != 0) return reaped == pid;
  return kill(pid, SIGKILL) == 0 && TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0)) == pid;
}

void kiln__end_children(bool (*is_spared)(pid_t)) {
  kiln__buffer room = {0};
  kiln__path thread;
  for (bool ended_one = true; ended_one;) {
    ended_one = false;
    char *children = read_children(first_thread(thread, getpid()), &room);
    for (pid_t pid; (pid = take_child(&children));) ended_one |= !is_spared(pid) && end_child(pid);
  }
  kiln__buffer_free(&room);
}

bool kiln__kill_children(void) {
  kiln__buffer room = {0};
  char *children = read_children("/proc/thread-self", &room);
  for (pid_t pid; (pid = take_child(&children));) kill(pid, SIGKILL);
  kiln__buffer_free(&room);
  return kiln__has_procfs();
}

/* Returns the letter by which /proc gives a process's state, or 0 if the process is gone. */
static char state_of(pid_t pid) {
  kiln__buffer room = {0};
  kiln__path thread;
  /* The state follows the program's name, which is in parentheses and may itself contain one. */
  const char *after_name = strrchr(read_thread_file(first_thread(thread, pid), "stat", &room), ')');
  char state = '\0';
  if (after_name && after_name[1]) state = after_name[2];
  kiln__buffer_free(&room);
  return state;
}

/* The first thread is a zombie as soon as it exits, even if others go on. */
bool kiln__has_exited(pid_t pid) {
  kiln__path status;
  char state = state_of(pid);
  if (state != 'Z') return !state && kill(pid, 0) != 0;
  return kiln__procfs_field(kiln__procfs_path(status, pid, "status"), "Threads") <= 1;
}

pid_t kiln__creator_of(pid_t pid) {
  kiln__path status;
  kiln__procfs_path(status, pid, "status");
  pid_t maker = kiln__procfs_pid((pid_t)kiln__procfs_field(status, "Tgid"));
  return maker == pid ? kiln__procfs_pid((pid_t)kiln__procfs_field(status, "PPid")) : maker;
}

static bool kill_children_of(void *context, const char *thread, const char *name) {
  kiln__buffer room = {0};
  (void)context, (void)name;
  char *children = read_children(thread, &room);
  for (pid_t child; (child = take_child(&children));) kiln__kill_tree(child);
  kiln__buffer_free(&room);
  return true;
}

/* The process is stopped first, so that it neither starts more children nor reaps those that are
 * listed. */
void kiln__kill_tree(pid_t pid) {
  kiln__path threads;
  if (kill(pid, SIGSTOP) == 0)
    kiln__each_in(kiln__procfs_path(threads, pid, "task"), kill_children_of, NULL);
  kill(pid, SIGKILL);
}

bool kiln__has_stopped_descendant(pid_t pid) {
  kiln__buffer room = {0};
  kiln__path thread;
  char *children = read_children(first_thread(thread, pid), &room);
  bool found = false;
  for (pid_t child; !found && (child = take_child(&children));)
    found = state_of(child) == 'T' || kiln__has_stopped_descendant(child);
  kiln__buffer_free(&room);
  return found;
}

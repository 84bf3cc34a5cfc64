/* Keeps an unsorted array of a worker's processes and threads, each with its subtree. */
#include "runner/worker/process_tree.h"

#include "base/procfs.h"
#include "tracer/descendants.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
  pid_t pid, subtree;
  bool is_ready; /* The process is a child worker that has said "ready". */
} member;

static member *members_of(const kiln__process_tree *tree) {
  return (member *)tree->members.at;
}

static size_t count_of(const kiln__process_tree *tree) {
  return tree->members.size / sizeof(member);
}

static member *find(const kiln__process_tree *tree, pid_t pid) {
  for (size_t i = 0; i < count_of(tree); i++)
    if (members_of(tree)[i].pid == pid) return &members_of(tree)[i];
  return NULL;
}

static void remove_member(kiln__process_tree *tree, member *gone) {
  *gone = members_of(tree)[count_of(tree) - 1];
  tree->members.size -= sizeof *gone;
}

/* Whether `pid` is a process rather than a further thread of one. */
static bool is_process(pid_t pid) {
  return syscall(SYS_tgkill, pid, pid, 0) == 0;
}

static bool is_ready_worker(const kiln__process_tree *tree, pid_t subtree) {
  if (subtree == KILN__TREE_ROOT) return tree->is_ready;
  const member *first = find(tree, subtree);
  return first && first->is_ready;
}

void kiln__process_tree_note_ready(kiln__process_tree *tree, pid_t subtree) {
  member *first = find(tree, subtree);
  if (first) first->is_ready = true;
  if (subtree == KILN__TREE_ROOT) tree->is_ready = true;
}

/* Returns the subtree that the new member belongs to. */
static pid_t add_member(kiln__process_tree *tree, pid_t pid, pid_t parents_subtree) {
  member added = {.pid = pid, .subtree = parents_subtree};
  if (is_ready_worker(tree, parents_subtree) && is_process(pid))
    added.subtree = tree->newest_subtree = pid;
  kiln__append(&tree->members, &added, sizeof added);
  if (tree->members.failed) exit(EXIT_FAILURE);
  return added.subtree;
}

/* A child's first event may come before its parent's fork event. The parent is then still stopped
 * in that event, so /proc names the right parent, unless the parent was killed there. */
pid_t kiln__subtree_of(kiln__process_tree *tree, pid_t pid) {
  const member *known = find(tree, pid);
  if (known) return known->subtree;
  if (pid == tree->worker) return KILN__TREE_ROOT;
  pid_t parent = kiln__creator_of(pid);
  if (parent == getpid()) return add_member(tree, pid, KILN__LEFTOVER);
  known = find(tree, parent);
  return add_member(tree, pid, known ? known->subtree : KILN__TREE_ROOT);
}

void kiln__process_tree_update(kiln__process_tree *tree, pid_t pid, pid_t born) {
  pid_t subtree = kiln__subtree_of(tree, pid);
  if (born && !find(tree, born) && kiln__can_wait_for(born)) add_member(tree, born, subtree);
  member *known = find(tree, pid);
  if (known && !kiln__can_wait_for(pid))
    remove_member(tree, known);
  else if (subtree == KILN__LEFTOVER)
    kill(pid, SIGKILL);
}

size_t kiln__subtree_size(const kiln__process_tree *tree, pid_t subtree) {
  size_t size = 0;
  for (size_t i = 0; i < count_of(tree); i++) size += members_of(tree)[i].subtree == subtree;
  return size;
}

/* A thread that calls exec vanishes without an event, so a listed pid may have been reused. */
void kiln__kill_subtree(kiln__process_tree *tree, pid_t subtree) {
  for (size_t i = count_of(tree); i > 0; i--) {
    member *each = &members_of(tree)[i - 1];
    if (each->subtree != subtree) continue;
    each->subtree = KILN__LEFTOVER;
    if (kiln__can_wait_for(each->pid))
      kill(each->pid, SIGKILL);
    else
      remove_member(tree, each);
  }
}

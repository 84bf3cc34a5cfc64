/* A traced worker runs several steps at once, and each system call must be charged to the right
 * step. So the supervisor records, for every process and thread, which child of the worker it
 * descends from. It records this at birth, because a process can leave its process group, and /proc
 * forgets the parent of an orphan.
 *
 * The root of the tree is everything that started before the worker was ready, such as a script
 * that wraps the worker. A subtree is a later child of the root together with its descendants, and
 * is identified by that child's pid. If that is a child worker, then its own later children start
 * subtrees in the same way. */
#pragma once

#include "base/buffer.h"

#include <sys/types.h>

/* These take the place of a subtree's pid. */
enum {
  KILN__TREE_ROOT = 0,
  KILN__LEFTOVER = -1, /* A finished step left the process behind, and it is to be killed. */
};

/* Initialise it to zero, and set `worker`. */
typedef struct {
  pid_t worker, newest_subtree;
  bool is_ready; /* The root has said "ready", so its new children start subtrees. */
  kiln__buffer members;
} kiln__process_tree;

/* Returns the subtree of a process that has a ptrace event waiting. */
pid_t kiln__subtree_of(kiln__process_tree *tree, pid_t pid);
/* Call this once that event has been handled. `born` is the process that it created, or 0. */
void kiln__process_tree_update(kiln__process_tree *tree, pid_t pid, pid_t born);
/* Notes that the worker of a subtree, or of the root, has said "ready". */
void kiln__process_tree_note_ready(kiln__process_tree *tree, pid_t subtree);
/* Counts the processes and threads of a subtree. */
size_t kiln__subtree_size(const kiln__process_tree *tree, pid_t subtree);
/* Kills every process of a subtree, including any that those are about to create. */
void kiln__kill_subtree(kiln__process_tree *tree, pid_t subtree);

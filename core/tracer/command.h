/* Makes the process that becomes a command. The child waits until its parent has attached to it,
 * arranges its folder, its streams and its filter, and then calls exec. */
#pragma once

#include "deps/in_place.h"

#include <signal.h>
#include <sys/types.h>

typedef struct {
  char **argv, **env;
  const char *program; /* the first file that a search of PATH would try to run, if it is known */
  const char *folder;  /* the working folder */
  int streams[4], stream_count; /* the descriptors that become 0, 1, 2 and so on */
  bool traced;
  /* The child may use this process's memory until it calls exec, which is much quicker than a copy.
   * The caller must then keep the command, and do nothing but follow the child, since the two share
   * even errno. */
  bool shares_memory;
  /* These two are set for a command that runs in place, which also keeps the signals that this
   * process ignores. */
  const kiln__inherited *inherited;
  const sigset_t *signal_mask;
} kiln__command;

/* Returns the value of PATH among a command's variables, or "". */
const char *kiln__search_path_of(const kiln__command *command);

/* Makes a command's child, and returns its id, or -1. The child starts when a byte is sent on
 * `*channel`, and sends errno back there if it cannot. The caller frees `*stack` once the child
 * has ended. */
pid_t kiln__make_child(const kiln__command *command, int *channel, void **stack);

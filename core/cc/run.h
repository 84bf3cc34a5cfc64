/* Runs a command in place, under the tracer, and publishes its effects (effects.h) as an entry.
 * This is to kiln-cc what an attempt (runner/attempt.h) is to a job. The command is a descendant of
 * its caller, so it has the caller's folder, limits, descriptors and process group. */
#pragma once

#include "cc/effects.h"
#include "cc/output.h"
#include "cc/proxy.h"
#include "runner/slots.h"
#include "store/entry.h"

typedef struct {
  /* The caller sets these fields, and leaves the rest zero. It also sets what recorder.h calls
   * optional, apart from `side` and `in_place`, and may set output.is_held. */
  kiln__proxy *proxy;
  char **argv, **env;
  const char *folder;            /* the real path of the current folder */
  const char *temporary;         /* the command's folder for temporary files */
  kiln__reader free_descriptors; /* inherited ones whose use changes no result, as wire numbers */
  kiln__slot_lease *lease;
  kiln__recorder recorder;
  kiln__output output;

  kiln__in_place in_place;
  kiln__side_uses side;
  kiln__process process;
  kiln__buffer descriptors; /* each inherited one, as an int */
  pthread_t thread;         /* It relays the output, and keeps the lease's heartbeat going. */
  atomic_bool has_ended;
  bool has_run; /* The command has run to its end, so it must not be run again. */
  bool lingers; /* Some of its processes are still running. */
  int status;   /* its wait status */
  double seconds;
  kiln__buffer effects;
} kiln__run_in_place;

/* Waits for one of `width` slots, and for the build lock on a key. Returns whether it waited. */
bool kiln__wait_for_slot(kiln__store *store, unsigned width, kiln__digest key,
                         kiln__slot_lease *lease);
/* Runs the command, and collects its effects. Unless its output is held, the proxy gets its status.
 * If it could not be run, or its result cannot be cached, the recorder has the reason. */
void kiln__run_command(kiln__run_in_place *run);
/* Stores the result. The caller sets the entry's key, backend and name. Appends the entry's record,
 * or else gives the recorder a reason. */
bool kiln__publish_run(kiln__run_in_place *run, kiln__entry entry, kiln__buffer *record);
/* Releases the proxy, and goes on tracing what the command left running until that has ended. */
void kiln__outlive_command(kiln__run_in_place *run);

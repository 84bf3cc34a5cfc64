/* The host's side of a job. Lua keeps the other side, in lua/kiln/front/embed/jobs.lua. */
#pragma once

#include "base/buffer.h"
#include "base/map.h"
#include "embed/callers.h"
#include "kiln.h"

#include <sys/queue.h>

/* A message about a job, which waits in its engine's queue until a thread has the Lua lock. */
typedef struct kiln__queued {
  STAILQ_ENTRY(kiln__queued) link;
  const char *verb;
  kiln__buffer arguments;
  char **environment; /* The host's environment, if it has changed since the previous message. */
  kiln__caller caller;
  kiln_job *job;
  bool is_release;
} kiln__queued;

struct kiln_job {
  kiln_engine *engine;
  double id; /* Lua knows the job by this number, which unlike an address is never reused. */
  void *tag;
  bool is_private; /* Whether libkiln has made it for itself. */
  kiln__queued start, release;

  /* The engine's state lock protects the remaining fields. */
  kiln_status status;
  kiln__buffer failure; /* The encoded error of a job that has failed. */
  bool is_announced;    /* Whether the job is in the list that kiln_next takes from. */
  bool is_awaited; /* Whether a thread has slept on it. Any other job wakes nobody when it ends. */
  bool is_released;
  kiln_value *result; /* The job's result, if Lua gave it when the job ended. */
  kiln__map results;  /* The values that the host has asked Lua for, by verb and output. */
  kiln__map paths;    /* The paths that the host has been given, as keys. */
  kiln__map kept;     /* Its launchers and their routes. */
  LIST_ENTRY(kiln_job) link;
  TAILQ_ENTRY(kiln_job) announcement;
};

/* What host, runner and job process say to each other, in the wire encoding. On the host's socket
 * each message is wrapped as one text.
 *
 *   to the runner   "configure", jobs, memory, idle seconds, nested
 *                   "submit", id, priority, job, job to try first or ""
 *                   "cancel", id
 *   to the host     id, answer
 *
 *   job       key, plan, shortcut, search, origins, unkeyed, secrets, PATH, backend, name,
 *             timeout, max bytes, max entries, watch, keep, alone, summary, elsewhere, check,
 *             source suffixes, time zone paths, only looks
 *   plan      files, steps, worker, outputs, env, inputs, anything else
 *   file      [name, text] or [name, "", digest], the digest being among the origins
 *   origin    [digest, path]
 *   steps     a text of steps, as a plan is a text of its fields
 *   step      [argv, stdout, depfiles, stdin, status, folder, warm], and then stderr if it is
 *             given; "" for what else is not
 *   shortcut  [] or [key of the job tried first or "", files, steps, worker, needs watching]
 *   check     [] or [steps, outputs, unkeyed]
 *   answer    entry, compiled, unwatchable, memory, repairs, finished
 */
#pragma once

#include "deps/lookup.h"
#include "deps/time_macros.h"
#include "store/evict.h"

/* One way to make a plan's outputs. */
typedef struct {
  kiln__reader files, steps, worker;
} kiln__recipe;

/* Steps that show whether an unwatched entry is still right. They get the plan's files. */
typedef struct {
  kiln__reader steps, outputs;
  kiln__reader unkeyed; /* variables, in place of the job's */
} kiln__check;

/* Borrows from the message that it was read from. */
typedef struct {
  kiln__bytes message;
  kiln__digest key;
  kiln__recipe recipe;
  kiln__reader outputs, env, inputs, search;
  kiln__recipe shortcut; /* has no steps if there is none */
  bool needs_first;      /* the shortcut builds on the outputs of `first_key` */
  bool needs_watching;   /* the shortcut declares less than the plan does */
  kiln__digest first_key;
  kiln__reader origins, unkeyed, secrets;
  const char *search_path, *backend, *name;
  double timeout;
  kiln__bounds bounds;
  bool watch, keep;
  bool alone;          /* no other job of any user of the store runs beside it */
  kiln__bytes summary; /* of the plan, kept for explanations */
  uint64_t elsewhere;  /* if other machines do its work, how many such jobs may run at once */
  kiln__check check;   /* has no steps if there is none */
  kiln__time_macros time_macros;
  bool only_looks; /* it is checked and looked up, and never built */
} kiln__job;

bool kiln__job_read(kiln__bytes message, kiln__job *job);

static inline bool kiln__has_check(const kiln__job *job) {
  return kiln__more(&job->check.steps);
}

typedef enum {
  KILN__TRACEABLE, /* as far as is known */
  KILN__UNTRACEABLE,
  /* This kiln runs in another's step, and borrows its slot. It cannot watch, but must not hide an
   * input from the one that does by using an entry that is only declared. */
  KILN__TRACED_FROM_OUTSIDE,
} kiln__tracing;

/* Whether a job's steps would be watched. */
bool kiln__is_traced(const kiln__job *job, kiln__tracing tracing);
/* Whether a job's shortcut may be taken. */
bool kiln__takes_shortcut(const kiln__job *job, kiln__tracing tracing);
/* Looks up one of a job's keys, with the job's PATH and basis in `query`. The record lies in
 * `room`, and its size is 0 on a miss. */
kiln__bytes kiln__job_lookup(const kiln__job *job, kiln__tracing tracing, kiln__snapshot *snapshot,
                             kiln__digest key, kiln__query query, kiln__buffer *room);

typedef struct {
  kiln__bytes entry;
  bool compiled;    /* rather than found */
  bool untraceable; /* watching turned out to be impossible here */
  uint64_t memory, repairs;
  double finished; /* on the steady clock */
} kiln__answer;

void kiln__answer_write(kiln__buffer *out, const kiln__answer *answer);
bool kiln__answer_read(kiln__bytes message, kiln__answer *answer);
/* Puts the answer for a job that left no entry in the store. */
void kiln__answer_failure(kiln__buffer *out, const kiln__job *job, kiln__status status,
                          const char *reason);

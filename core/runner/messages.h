/* The messages that a host, its runner and the runner's job processes exchange.
 *
 * Every message has named fields (base/named_fields.h), and "?" marks a flag or an optional field.
 * The host's socket is a stream, so each message on it is framed as one text. The Lua side is
 * kiln.engine.runner and kiln.engine.messages.
 *
 *   request  = kind="configure" jobs memory idle nested?
 *            | kind="submit" id priority job first?     `first` is the shortcut's prerequisite job
 *            | kind="cancel" id
 *   response = kind="reply" id, and a reply's fields    one for each submit that is not cancelled
 *            | kind="note" id, and a note's fields      any number before a verbose job's reply
 *   note     = step argv worker | output                a step starts, or has printed something
 *   reply    = record outcome untraceable? memory repairs finished first_seconds? group_size?
 *   outcome  = "compiled" | "cached"
 *
 *   job      = key plan preloads? shortcut? group? check? search origins unkeyed secrets
 *              search_path backend name timeout max_size max_entries summary remote_jobs
 *              source_suffixes zone_paths watch? keep? alone? lookup_only? verbose? keep_scratch?
 *              checkout? background?
 *   shortcut = files steps worker min_waiting cost saving first_key? needs_watching? fails_alike?
 *   group    = unit name files text steps               `unit` is a job
 *   check    = steps outputs unkeyed
 *
 * A job may also have both `noise`, a list of patterns, and `tool_caches`, a list of
 * [name identity shared variable link] in which "" stands for a field that is not given.
 *
 * A job that keeps side outputs has `side_except`, the names in the work folder that are none.
 *
 * The parts below are positional, because a job's key is the hash of their encoding. They cannot
 * change without invalidating every cache, which is why a step's later additions are left out
 * unless one is given. A large text is in the key by its content, and in a message by its digest.
 *
 *   plan     = text of: files steps worker outputs env inputs, and then items that are only keyed
 *   files    = list of [name content] or [name "" digest]; `origins` has the path for a digest
 *   origins  = list of [digest path]
 *   steps    = text of: [argv stdout depfiles stdin status folder warm later?]...
 *              in which "" stands for a field that is not given
 *   later    = stderr | stderr command fallback [(line word)...]?
 */
#pragma once

#include "base/named_fields.h"
#include "deps/lookup.h"
#include "deps/time_macros.h"
#include "store/evict.h"

/* One way to make a plan's outputs: either the plan's own steps, or its shortcut (fast path). */
typedef struct {
  kiln__reader files, steps;
  kiln__reader worker;   /* the command of the worker that runs the warm steps; may be empty */
  kiln__reader preloads; /* texts that lead to the child of that worker which should run them */
} kiln__build_spec;

/* When a shortcut's prerequisite is worth building, and worth waiting for. */
typedef struct {
  uint64_t min_waiting; /* It is built only once this many requests wait for it. */
  double cost;          /* the seconds that it is expected to take, or 0 if that is not known */
  double saving;        /* the seconds that it is expected to save each job, or 0 */
} kiln__payback;

/* Steps that tell whether an untraced entry is still valid. They run on the plan's files. */
typedef struct {
  kiln__reader steps, outputs;
  kiln__reader unkeyed; /* variables that replace the job's unkeyed ones */
} kiln__check;

/* Says how a job may be built in a group. Jobs whose `unit` messages are equal can share one run of
 * the unit, and each then makes its own outputs from the unit's. */
typedef struct {
  kiln__bytes unit;      /* a job's message; empty if the job is never built in a group */
  const char *name;      /* A unit's log that holds this name blames this job. */
  kiln__bytes text;      /* this job's part of the unit's file "kiln-members" */
  kiln__build_spec spec; /* Its files are staged for the unit too. */
} kiln__membership;

/* What a job does about side outputs (side_outputs.h). */
typedef struct {
  bool has_view;       /* Its work folder stands for the caller's. */
  bool is_kept;        /* Its side outputs become part of the entry. */
  kiln__reader except; /* the names that its steps write for their own use */
} kiln__side_policy;

/* The runner's unit of work. Every field points into `message`, which must outlive the job. */
typedef struct {
  kiln__bytes message;
  kiln__digest key;
  kiln__build_spec spec;
  kiln__reader outputs, inputs;
  kiln__reader env, unkeyed, secrets; /* lists of NAME=VALUE; only `env` is part of the key */
  kiln__reader search;                /* folders where a new file could shadow one in a depfile */
  kiln__reader origins;
  kiln__reader tool_caches, noise;
  const char *search_path; /* the PATH that the steps get */
  const char *backend, *name;
  kiln__bytes summary; /* a description of the plan, which is stored for kiln.explain */
  double timeout;
  kiln__bounds bounds;
  kiln__time_macros time_macros;
  const char *checkout; /* the folder that the entry may be moved from (deps/checkout.h), or NULL */

  kiln__build_spec shortcut; /* It has no steps if the plan has no shortcut. */
  bool needs_first;          /* The shortcut builds on the outputs of the entry at `first_key`. */
  kiln__digest first_key;
  kiln__payback payback;
  bool needs_watching; /* The shortcut declares fewer inputs than the plan, so it must be traced. */
  bool fails_alike;    /* A step of the shortcut fails just as the plan's own would. */
  kiln__check check;   /* It has no steps if the plan has no check. */
  kiln__membership group;
  kiln__side_policy side;

  bool watch;       /* The steps should be traced. */
  bool keep;        /* The job may be looked up in the cache, and its result cached. */
  bool alone;       /* No other job of any user of the store may run at the same time. */
  bool lookup_only; /* The job is checked and looked up, but never built. */
  bool verbose;     /* Its process sends notes while it runs. */
  /* A folder to copy the scratch folder to, or NULL. Such a job is built even if it is cached. */
  const char *keep_scratch;
  /* If other machines do the job's work, this many such jobs may run at once. Otherwise it is 0. */
  uint64_t remote_jobs;
  bool background; /* Nothing waits for the job, so it takes the first of those slots. */
} kiln__job;

/* Returns false if the message is malformed. */
bool kiln__job_read(kiln__bytes message, kiln__job *job);

static inline bool kiln__has_check(const kiln__job *job) {
  return kiln__more(&job->check.steps);
}

/* Whether ptrace can be used in this runner. */
typedef enum {
  KILN__TRACEABLE, /* No attempt to trace has failed yet. */
  KILN__UNTRACEABLE,
  /* This kiln runs inside a step of another kiln, and borrows that step's slot. It cannot trace. It
   * must not use an entry with only declared inputs either, which would hide inputs from the outer
   * kiln's tracer. */
  KILN__TRACED_FROM_OUTSIDE,
} kiln__tracing;

/* Whether a job's steps would be traced. */
bool kiln__is_traced(const kiln__job *job, kiln__tracing tracing);
/* Whether a job has a shortcut that it may take. */
bool kiln__takes_shortcut(const kiln__job *job, kiln__tracing tracing);
/* Looks up `key`, which is the job's own or its prerequisite's. The job supplies the PATH and the
 * dependency source of `query`. The entry's record lies in `room`, and is empty on a cache miss. */
kiln__bytes kiln__job_lookup(const kiln__job *job, kiln__tracing tracing, kiln__snapshot *snapshot,
                             kiln__digest key, kiln__query query, kiln__buffer *room);

/* The result of a job, whether it succeeded or failed. */
typedef struct {
  kiln__bytes record;   /* the entry, as in store/entry.h */
  bool compiled;        /* A job process ran the steps to produce the entry. */
  bool untraceable;     /* Tracing turned out to be impossible on this machine. */
  uint64_t memory;      /* the peak resident size of any process of the steps, in bytes */
  uint64_t repairs;     /* how many times the job process had to repair the store */
  double finished;      /* when the job ended, on the monotonic clock */
  double first_seconds; /* how long the prerequisite that it used took to build, or 0 */
  uint64_t group_size;  /* how many jobs shared its unit, or 0 if it was built alone */
} kiln__reply;

void kiln__reply_write(kiln__buffer *out, const kiln__reply *reply);
/* Returns false if the message is malformed or truncated. */
bool kiln__reply_read(kiln__bytes message, kiln__reply *reply);
/* Writes the reply for a job that failed without leaving an entry in the store. */
void kiln__reply_failure(kiln__buffer *out, const kiln__job *job, kiln__status status,
                         const char *reason);

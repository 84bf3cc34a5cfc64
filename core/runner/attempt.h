/* An attempt is one run of a build spec in a fresh scratch folder. It stages the spec's files, runs
 * the steps while recording what they depend on, and collects the outputs. A job (job.h) may need
 * several attempts: one for its shortcut, one for its own steps, and more if the store fails it.
 *
 *   FOLDER/work   where the files are staged and the steps run, or a view of it (side_outputs.h)
 *   FOLDER/home   the steps' HOME and TMPDIR
 *   FOLDER/kept   the outputs, or after a failure the staged files; it becomes the entry's folder
 *   FOLDER/NAME   likewise for each member, if the attempt is at a group's unit
 */
#pragma once

#include "runner/messages.h"
#include "runner/tool_caches.h"
#include "runner/watchdog.h"

typedef struct {
  /* The caller sets these fields, and leaves the rest zero. */
  kiln__store *store;
  const kiln__job *job;
  kiln__watchdog *watchdog;
  int supervisor; /* the channel to the supervisor of the spec's worker, or -1 */
  bool traced;
  const kiln__entry *first; /* the prerequisite whose outputs are staged too, or NULL */

  kiln__reader worker, preloads;
  kiln__status status;
  kiln__path reason;     /* why the attempt failed */
  uint64_t step;         /* the step that is running or that failed, counted from 1; or 0 */
  uint64_t memory;       /* the peak resident size of any process of the steps, in bytes */
  int shortage;          /* the error with which the machine failed it, such as ENOSPC; or 0 */
  bool untraceable;      /* The attempt was abandoned, because a step could not be traced. */
  bool resists_tracing;  /* The step itself was the cause, so other jobs can still be traced. */
  bool declares;         /* The plan lists some inputs, or a step has a depfile. */
  bool lost_files;       /* The attempt failed, and some of the staged files have disappeared. */
  bool worker_reports;   /* The worker is not traced, and has made a report (deps/report.h). */
  bool has_silent_step;  /* A step ran that was not traced, and whose worker, if any, makes none. */
  kiln__path report_gap; /* what the worker or a job did whose inputs no report has, or "" */
  kiln__buffer log;
  kiln__recorder recorder;
  kiln__side_uses side;
  kiln__tool_caches tool_caches; /* They are held only while the attempt runs. */
  kiln__buffer manifest; /* what a supervisor recorded; the caller adds the recorder's share */
  kiln__path folder, work;
  kiln__path kept;      /* It is "" if nothing could be kept. */
  kiln__buffer outputs; /* [name, digest] for each file in `kept` */
} kiln__attempt;

/* Runs the spec. `status` tells the result. */
void kiln__attempt_run(kiln__attempt *attempt, kiln__build_spec spec);
/* Where an attempt has put the outputs of one of its group's members. */
typedef struct {
  kiln__path folder;
  kiln__buffer outputs; /* [name, digest] for each file in the folder */
} kiln__member_outputs;

/* Runs a member's steps on the outputs of a unit that has been built. Their dependencies are added
 * to the unit's, so the tools that every member runs are examined only once. Returns true if the
 * steps succeeded and printed nothing. Either way the caller frees `kept->outputs`. */
bool kiln__attempt_run_member(kiln__attempt *unit, const kiln__job *member,
                              kiln__member_outputs *kept);
/* Records a failure, unless an earlier one is recorded. Always returns false. */
bool kiln__attempt_fail(kiln__attempt *attempt, kiln__status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Whether the scratch folder has been removed, as happens when the user deletes the cache. */
bool kiln__attempt_lost_folder(const kiln__attempt *attempt);
/* Gives the scratch folder's path, and makes it the caller's task to remove that folder. */
void kiln__attempt_leave_folder(kiln__attempt *attempt, kiln__path folder);
/* Removes the scratch folder, and frees the attempt's memory. */
void kiln__attempt_free(kiln__attempt *attempt);

#include "runner/steps.h"

#include "base/clock.h"
#include "deps/declared.h"
#include "runner/execute.h"

#include <errno.h>
#include <sys/wait.h>

static int signal_of(kiln__outcome outcome) {
  return WIFSIGNALED(outcome.status) ? WTERMSIG(outcome.status) : outcome.signal;
}

/* Notes why a step's own choice to fail might not be made again. */
static void doubt_refusal(kiln__attempt *attempt) {
  kiln__recorder *recorder = &attempt->recorder;
  kiln__note_failure(recorder, recorder);
  if (kiln__more(&attempt->job->secrets))
    kiln__mark_uncacheable(recorder, "a refusal", "may be due to a secret, which is not keyed");
  if (!attempt->traced)
    kiln__mark_uncacheable(recorder, "a step", "failed, and was not watched to see why");
}

static bool judge_success(kiln__attempt *attempt, kiln__outcome outcome) {
  if (outcome.crash)
    kiln__mark_uncacheable(&attempt->recorder,
                           "a process of a step got this signal:", strsignal(outcome.crash));
  return attempt->status == KILN__BUILT;
}

/* A program that has run out of memory often crashes next, so a shortage comes before a signal. */
static bool judge(kiln__attempt *attempt, const char *program, kiln__outcome outcome) {
  if (attempt->untraceable)
    return kiln__attempt_fail(attempt, KILN__FAILED, "cannot watch %s", program);
  if (outcome.status == 0 && !outcome.error) return judge_success(attempt, outcome);
  if (attempt->minder->progress.interrupted) return kiln__attempt_time_out(attempt, program);
  bool is_missing = outcome.error == ENOENT || outcome.error == EACCES || outcome.error == ENOTDIR;
  if (outcome.error)
    return kiln__attempt_fail(attempt, is_missing ? KILN__MISSING : KILN__FAILED,
                              "cannot run %s: %s", program, strerror(outcome.error));
  int signal = signal_of(outcome);
  if (outcome.shortage && signal != SIGKILL)
    return kiln__attempt_fail(attempt, KILN__FAILED, "%s failed: %s", program,
                              strerror(outcome.shortage));
  if (signal)
    return kiln__attempt_fail(attempt, signal == SIGKILL ? KILN__KILLED : KILN__FAILED,
                              "%s was ended by signal %d (%s)", program, signal, strsignal(signal));
  doubt_refusal(attempt);
  return kiln__attempt_fail(attempt, KILN__STEP_FAILED, "%s exited with status %d", program,
                            WEXITSTATUS(outcome.status));
}

static void note_watching(kiln__attempt *attempt, kiln__outcome outcome) {
  attempt->resists_tracing = outcome.resists_tracing && !attempt->minder->progress.interrupted;
  attempt->untraceable = outcome.untraceable || attempt->resists_tracing;
}

static void declare_step(kiln__attempt *attempt, kiln__step done, int64_t start) {
  kiln__recorder *recorder = &attempt->recorder;
  kiln__buffer files = {0};
  recorder->since = start;
  while (kiln__more(&done.depfiles)) {
    const char *name = kiln__take_text(&done.depfiles);
    kiln__use use = attempt->traced ? KILN__PROBES : KILN__READS;
    if (!kiln__declare_depfile(recorder, done.folder, name, use, &files) && !attempt->traced)
      kiln__mark_uncacheable(recorder, name, "was not written, and the steps cannot be watched");
  }
  if (!attempt->traced && !kiln__has_check(attempt->job))
    kiln__declare_shadows(recorder, kiln__read(kiln__view(&files)), attempt->job->search);
  recorder->since = 0;
  kiln__buffer_free(&files);
}

/* Any word before the first option may be a program, as launchers run their arguments. */
static void declare_programs(kiln__attempt *attempt, const kiln__step *step) {
  for (kiln__reader argv = step->argv; kiln__more(&argv);) {
    const char *word = kiln__take_text(&argv);
    if (word[0] == '-') return;
    kiln__declare_program(&attempt->recorder, step->folder, word);
  }
}

/* A status is a result only if it would repeat, unless nothing is to be kept anyway. */
static bool record_status(kiln__attempt *attempt, const kiln__step *step, kiln__outcome outcome) {
  kiln__path path, text;
  bool exited = WIFEXITED(outcome.status) && !outcome.signal && !outcome.shortage;
  if (!step->status[0] || outcome.error || attempt->untraceable ||
      attempt->minder->progress.interrupted || (outcome.status && !exited && attempt->job->keep))
    return false;
  int status =
      WIFEXITED(outcome.status) ? WEXITSTATUS(outcome.status) : 128 + WTERMSIG(outcome.status);
  if (status) doubt_refusal(attempt);
  return kiln__make_parents(kiln__join(path, attempt->work, step->status), 0777) &&
         kiln__write_file(path, kiln__text(kiln__format(text, "%d\n", status)));
}

static bool run_step(kiln__attempt *attempt, const kiln__step *next, int64_t start) {
  attempt->step++;
  if (!attempt->traced && !next->warm) declare_programs(attempt, next);
  kiln__outcome outcome = kiln__execute(attempt, next);
  kiln__minder_take_log(attempt->minder, &attempt->log);
  note_watching(attempt, outcome);
  if (outcome.shortage && !outcome.is_short_elsewhere) attempt->shortage = outcome.shortage;
  if (outcome.memory > attempt->memory) attempt->memory = outcome.memory;
  if (record_status(attempt, next, outcome)) outcome.status = 0;
  if (!judge(attempt, next->program, outcome)) return false;
  declare_step(attempt, *next, start);
  return true;
}

static bool warm_up(kiln__attempt *attempt) {
  kiln__reader worker = attempt->worker;
  kiln__outcome outcome = kiln__warm_up(attempt);
  note_watching(attempt, outcome);
  return judge(attempt, kiln__take_text(&worker), outcome);
}

/* Unwatched files are seen only afterwards, so any later change must get a later stamp. */
static int64_t start_time(bool traced) {
  int64_t start = kiln__clock(CLOCK_REALTIME);
  for (int tries = 0; !traced && kiln__clock(CLOCK_REALTIME_COARSE) <= start && tries < 50; tries++)
    kiln__sleep(0.001);
  return start;
}

bool kiln__run_steps(kiln__attempt *attempt, kiln__reader steps) {
  int64_t start = start_time(attempt->traced);
  const atomic_bool *interrupted = &attempt->minder->progress.interrupted;
  attempt->declares = kiln__more(&attempt->job->inputs);
  if (!kiln__more(&steps) && kiln__more(&attempt->worker)) return warm_up(attempt);
  for (kiln__reader inputs = attempt->job->inputs; kiln__more(&inputs);)
    kiln__declare_tree(&attempt->recorder, kiln__take_text(&inputs), interrupted);
  if (*interrupted) return kiln__attempt_time_out(attempt, "reading its inputs");
  while (kiln__more(&steps)) {
    kiln__step next;
    kiln__take_step(attempt, &steps, &next);
    attempt->declares |= kiln__more(&next.depfiles);
    if (!run_step(attempt, &next, start)) return false;
  }
  attempt->step = 0;
  return true;
}

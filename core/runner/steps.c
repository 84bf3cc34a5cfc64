#include "runner/steps.h"

#include "base/clock.h"
#include "deps/declared.h"
#include "runner/execute.h"

#include <errno.h>
#include <sys/wait.h>

static int signal_of(kiln__ending ending) {
  return WIFSIGNALED(ending.status) ? WTERMSIG(ending.status) : ending.signal;
}

/* Notes why a step's own choice to fail might not be made again. */
static void doubt_refusal(kiln__attempt *attempt) {
  kiln__recorder *recorder = &attempt->recorder;
  kiln__note_failure(recorder, recorder);
  if (kiln__more(&attempt->job->secrets))
    kiln__doubt(recorder, "a refusal", "may be due to a secret, which is not keyed");
  if (!attempt->watched) kiln__doubt(recorder, "a step", "failed, and was not watched to see why");
}

static bool judge_success(kiln__attempt *attempt, kiln__ending ending) {
  if (ending.crash)
    kiln__doubt(&attempt->recorder,
                "a process of a step got this signal:", strsignal(ending.crash));
  return attempt->verdict == KILN__BUILT;
}

/* A program that has run out of memory often crashes next, so a shortage comes before a signal. */
static bool judge(kiln__attempt *attempt, const char *program, kiln__ending ending) {
  if (attempt->unwatchable)
    return kiln__attempt_fail(attempt, KILN__FAILED, "cannot watch %s", program);
  if (ending.status == 0 && !ending.error) return judge_success(attempt, ending);
  if (attempt->minder->progress.interrupted) return kiln__attempt_time_out(attempt, program);
  bool is_missing = ending.error == ENOENT || ending.error == EACCES || ending.error == ENOTDIR;
  if (ending.error)
    return kiln__attempt_fail(attempt, is_missing ? KILN__MISSING : KILN__FAILED,
                              "cannot run %s: %s", program, strerror(ending.error));
  int signal = signal_of(ending);
  if (ending.shortage && signal != SIGKILL)
    return kiln__attempt_fail(attempt, KILN__FAILED, "%s failed: %s", program,
                              strerror(ending.shortage));
  if (signal)
    return kiln__attempt_fail(attempt, signal == SIGKILL ? KILN__KILLED : KILN__FAILED,
                              "%s was ended by signal %d (%s)", program, signal, strsignal(signal));
  doubt_refusal(attempt);
  return kiln__attempt_fail(attempt, KILN__REFUSED, "%s exited with status %d", program,
                            WEXITSTATUS(ending.status));
}

static void note_watching(kiln__attempt *attempt, kiln__ending ending) {
  attempt->resists_tracing = ending.resists_tracing && !attempt->minder->progress.interrupted;
  attempt->unwatchable = ending.unwatchable || attempt->resists_tracing;
}

static void declare_step(kiln__attempt *attempt, kiln__step done, int64_t start) {
  kiln__recorder *recorder = &attempt->recorder;
  kiln__buffer files = {0};
  recorder->since = start;
  while (kiln__more(&done.depfiles)) {
    const char *name = kiln__take_text(&done.depfiles);
    kiln__use use = attempt->watched ? KILN__PROBES : KILN__READS;
    if (!kiln__declare_depfile(recorder, done.folder, name, use, &files) && !attempt->watched)
      kiln__doubt(recorder, name, "was not written, and the steps cannot be watched");
  }
  if (!attempt->watched && !kiln__has_check(attempt->job))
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
static bool record_status(kiln__attempt *attempt, const kiln__step *step, kiln__ending ending) {
  kiln__path path, text;
  bool exited = WIFEXITED(ending.status) && !ending.signal && !ending.shortage;
  if (!step->status[0] || ending.error || attempt->unwatchable ||
      attempt->minder->progress.interrupted || (ending.status && !exited && attempt->job->keep))
    return false;
  int status =
      WIFEXITED(ending.status) ? WEXITSTATUS(ending.status) : 128 + WTERMSIG(ending.status);
  if (status) doubt_refusal(attempt);
  return kiln__make_parents(kiln__join(path, attempt->work, step->status), 0777) &&
         kiln__write_file(path, kiln__text(kiln__format(text, "%d\n", status)));
}

static bool run_step(kiln__attempt *attempt, const kiln__step *next, int64_t start) {
  attempt->step++;
  if (!attempt->watched && !next->warm) declare_programs(attempt, next);
  kiln__ending ending = kiln__execute(attempt, next);
  kiln__minder_take_log(attempt->minder, &attempt->log);
  note_watching(attempt, ending);
  if (ending.shortage && !ending.is_short_elsewhere) attempt->shortage = ending.shortage;
  if (ending.memory > attempt->memory) attempt->memory = ending.memory;
  if (record_status(attempt, next, ending)) ending.status = 0;
  if (!judge(attempt, next->program, ending)) return false;
  declare_step(attempt, *next, start);
  return true;
}

static bool warm_up(kiln__attempt *attempt) {
  kiln__reader worker = attempt->worker;
  kiln__ending ending = kiln__warm_up(attempt);
  note_watching(attempt, ending);
  return judge(attempt, kiln__take_text(&worker), ending);
}

/* Unwatched files are seen only afterwards, so any later change must get a later stamp. */
static int64_t start_time(bool watched) {
  int64_t start = kiln__clock(CLOCK_REALTIME);
  for (int tries = 0; !watched && kiln__clock(CLOCK_REALTIME_COARSE) <= start && tries < 50;
       tries++)
    kiln__sleep(0.001);
  return start;
}

bool kiln__run_steps(kiln__attempt *attempt, kiln__reader steps) {
  int64_t start = start_time(attempt->watched);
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

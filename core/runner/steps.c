#include "runner/steps.h"

#include "base/clock.h"
#include "inputs/declared.h"
#include "runner/execute.h"

#include <errno.h>
#include <sys/wait.h>

/* Only the arguments of calls are watched, not their results, so the machine's failures show only
 * in what a tool says. The steps' locale is fixed, and with it these words. */
static const char *machine_trouble(const kiln__buffer *log) {
  static const int ERRORS[] = {ENOSPC, EDQUOT, ENOMEM, EMFILE, ENFILE, EAGAIN, EIO, EFBIG, ESTALE};
  static const char *const PHRASES[] = {"out of memory", "memory exhausted", "bad_alloc",
                                        "failed to map segment"};
  kiln__bytes text = kiln__view(log);
  for (size_t i = 0; i < KILN__COUNT(ERRORS) + KILN__COUNT(PHRASES); i++) {
    const char *words =
        i < KILN__COUNT(ERRORS) ? strerror(ERRORS[i]) : PHRASES[i - KILN__COUNT(ERRORS)];
    if (memmem(text.at, text.size, words, strlen(words))) return words;
  }
  return NULL;
}

static bool judge(kiln__attempt *attempt, const char *program, kiln__ending ending) {
  if (ending.status == 0 && !ending.error) return attempt->verdict == KILN__BUILT;
  if (attempt->minder->progress.interrupted) return kiln__attempt_time_out(attempt, program);
  bool is_missing = ending.error == ENOENT || ending.error == EACCES || ending.error == ENOTDIR;
  if (ending.error)
    return kiln__attempt_fail(attempt, is_missing ? KILN__MISSING : KILN__FAILED,
                              "cannot run %s: %s", program, strerror(ending.error));
  int signal = WIFSIGNALED(ending.status) ? WTERMSIG(ending.status) : ending.signal;
  if (signal)
    return kiln__attempt_fail(attempt, signal == SIGKILL ? KILN__KILLED : KILN__FAILED,
                              "%s was ended by signal %d (%s)", program, signal, strsignal(signal));
  const char *trouble = machine_trouble(&attempt->log);
  if (trouble) return kiln__attempt_fail(attempt, KILN__FAILED, "%s failed: %s", program, trouble);
  if (kiln__more(&attempt->job->secrets))
    kiln__doubt(&attempt->recorder, "a refusal", "may be due to a secret, which is not keyed");
  return kiln__attempt_fail(attempt, KILN__REFUSED, "%s exited with status %d", program,
                            WEXITSTATUS(ending.status));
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
  bool exited = WIFEXITED(ending.status) && !ending.signal && !machine_trouble(&attempt->log);
  if (!step->status[0] || ending.error || ending.unwatchable ||
      attempt->minder->progress.interrupted || (!exited && attempt->job->keep))
    return false;
  int status =
      WIFEXITED(ending.status) ? WEXITSTATUS(ending.status) : 128 + WTERMSIG(ending.status);
  return kiln__make_parents(kiln__join(path, attempt->work, step->status), 0777) &&
         kiln__write_file(path, kiln__text(kiln__format(text, "%d\n", status)));
}

static bool run_step(kiln__attempt *attempt, const kiln__step *next, int64_t start) {
  attempt->step++;
  if (!attempt->watched && !next->warm) declare_programs(attempt, next);
  kiln__ending ending = kiln__execute(attempt, next);
  kiln__minder_take_log(attempt->minder, &attempt->log);
  attempt->unwatchable = ending.unwatchable;
  if (ending.memory > attempt->memory) attempt->memory = ending.memory;
  if (record_status(attempt, next, ending)) ending.status = 0;
  if (!judge(attempt, next->program, ending)) return false;
  declare_step(attempt, *next, start);
  return true;
}

static bool warm_up(kiln__attempt *attempt) {
  kiln__reader worker = attempt->worker;
  kiln__ending ending = kiln__warm_up(attempt);
  attempt->unwatchable = ending.unwatchable;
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

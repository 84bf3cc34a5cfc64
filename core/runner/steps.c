#include "runner/steps.h"

#include "base/clock.h"
#include "inputs/declared.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
  kiln__reader argv;
  const char *program, *output;
  kiln__reader depfiles;
} step;

static step take_step(kiln__reader *steps) {
  kiln__reader in = kiln__take_list(steps), argv = kiln__take_list(&in);
  step taken = {.argv = argv};
  taken.program = kiln__take_text(&argv);
  taken.output = kiln__take_text(&in);
  taken.depfiles = kiln__take_list(&in);
  return taken;
}

static void add_pointers(kiln__buffer *vector, kiln__reader texts) {
  while (kiln__more(&texts)) {
    const char *text = kiln__take_text(&texts);
    kiln__append(vector, &text, sizeof text);
  }
}

static char **end_vector(kiln__buffer *vector) {
  kiln__append(vector, &(char *){NULL}, sizeof(char *));
  return vector->failed ? NULL : (char **)vector->at;
}

static void add_default(kiln__buffer *env, const kiln__job *job, const char *prefix,
                        const char *value) {
  for (kiln__reader given = job->env; kiln__more(&given);)
    if (kiln__starts(kiln__take_text(&given), prefix)) return;
  kiln__buffer variable = {0};
  kiln__append(&variable, prefix, strlen(prefix));
  kiln__append(&variable, value, strlen(value));
  kiln__put_bytes(env, kiln__view(&variable));
  env->failed |= variable.failed;
  kiln__buffer_free(&variable);
}

static char **environment(const kiln__attempt *attempt, kiln__buffer *vector, kiln__buffer *room) {
  const kiln__job *job = attempt->job;
  kiln__path home;
  add_default(room, job, "PATH=", job->search_path);
  add_default(room, job, "HOME=", kiln__join(home, attempt->folder, "home"));
  add_default(room, job, "TMPDIR=", home);
  add_pointers(vector, kiln__read(kiln__view(room)));
  add_pointers(vector, job->env);
  add_pointers(vector, job->unkeyed);
  add_pointers(vector, job->secrets);
  return room->failed ? NULL : end_vector(vector);
}

static int open_output(const kiln__attempt *attempt, const char *name) {
  kiln__path path;
  if (!name[0]) return fcntl(attempt->minder->log_pipe[1], F_DUPFD_CLOEXEC, 0);
  kiln__make_parents(kiln__join(path, attempt->work, name), 0777);
  return open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
}

static kiln__ending execute(kiln__attempt *attempt, const step *next) {
  kiln__buffer argv = {0}, env = {0}, room = {0};
  add_pointers(&argv, next->argv);
  kiln__command command = {.argv = end_vector(&argv),
                           .env = environment(attempt, &env, &room),
                           .folder = attempt->work,
                           .output = open_output(attempt, next->output),
                           .errors = attempt->minder->log_pipe[1],
                           .recorder = attempt->watched ? &attempt->recorder : NULL};
  kiln__ending ending = {.error = errno};
  if (command.argv && command.env && command.output >= 0)
    ending = kiln__run(&command, &attempt->minder->progress);
  if (command.output >= 0) close(command.output);
  kiln__buffer_free(&argv);
  kiln__buffer_free(&env);
  kiln__buffer_free(&room);
  return ending;
}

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
  if (ending.status == 0 && !ending.error) return true;
  if (attempt->minder->progress.interrupted)
    return kiln__attempt_fail(attempt, KILN__TIMED_OUT, "%s did not finish within %g s", program,
                              attempt->job->timeout);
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

static void declare_step(kiln__attempt *attempt, step done, int64_t start) {
  kiln__recorder *recorder = &attempt->recorder;
  kiln__buffer files = {0};
  recorder->since = start;
  while (kiln__more(&done.depfiles)) {
    const char *name = kiln__take_text(&done.depfiles);
    kiln__use use = attempt->watched ? KILN__PROBES : KILN__READS;
    if (!kiln__declare_depfile(recorder, attempt->work, name, use, &files) && !attempt->watched)
      kiln__doubt(recorder, name, "was not written, and the steps cannot be watched");
  }
  if (!attempt->watched)
    kiln__declare_shadows(recorder, kiln__read(kiln__view(&files)), attempt->job->search);
  recorder->since = 0;
  kiln__buffer_free(&files);
}

/* Any word before the first option may be a program, as launchers run their arguments. */
static void declare_programs(kiln__attempt *attempt, kiln__reader argv) {
  while (kiln__more(&argv)) {
    const char *word = kiln__take_text(&argv);
    if (word[0] == '-') return;
    kiln__declare_program(&attempt->recorder, attempt->work, word);
  }
}

static bool run_step(kiln__attempt *attempt, step next, int64_t start) {
  attempt->step++;
  if (!attempt->watched) declare_programs(attempt, next.argv);
  kiln__ending ending = execute(attempt, &next);
  kiln__minder_take_log(attempt->minder, &attempt->log);
  attempt->unwatchable = ending.unwatchable;
  if (ending.memory > attempt->memory) attempt->memory = ending.memory;
  if (!judge(attempt, next.program, ending)) return false;
  declare_step(attempt, next, start);
  return true;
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
  bool declares = kiln__more(&attempt->job->inputs);
  for (kiln__reader inputs = attempt->job->inputs; kiln__more(&inputs);)
    kiln__declare_tree(&attempt->recorder, kiln__take_text(&inputs));
  while (kiln__more(&steps)) {
    step next = take_step(&steps);
    declares |= kiln__more(&next.depfiles);
    if (!run_step(attempt, next, start)) return false;
  }
  if (!attempt->watched && !declares)
    kiln__doubt(&attempt->recorder, "the plan", "declares no inputs, and cannot be watched");
  attempt->step = 0;
  return true;
}

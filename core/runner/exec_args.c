/* Builds null-terminated arrays of pointers to the strings in a job's message. */
#include "runner/exec_args.h"

static void add_pointers(kiln__buffer *vector, kiln__reader texts) {
  while (kiln__more(&texts)) {
    const char *text = kiln__take_text(&texts);
    kiln__append(vector, &text, sizeof text);
  }
}

/* Returns NULL if memory ran out. */
static char **end_vector(kiln__buffer *vector) {
  kiln__append(vector, &(char *){NULL}, sizeof(char *));
  return vector->failed ? NULL : (char **)vector->at;
}

static bool has_variable(kiln__reader variables, const char *prefix) {
  while (kiln__more(&variables))
    if (kiln__starts(kiln__take_text(&variables), prefix)) return true;
  return false;
}

/* Adds a variable unless it is set already. `prefix` is the name followed by "=". */
static void add_default(kiln__buffer *defaults, const kiln__job *job, const char *prefix,
                        const char *value) {
  if (has_variable(job->env, prefix) || has_variable(job->unkeyed, prefix)) return;
  if (has_variable(kiln__read(kiln__view(defaults)), prefix)) return;
  kiln__buffer variable = {0};
  kiln__append(&variable, prefix, strlen(prefix));
  kiln__append(&variable, value, strlen(value));
  kiln__put_bytes(defaults, kiln__view(&variable));
  defaults->failed |= variable.failed;
  kiln__buffer_free(&variable);
}

bool kiln__exec_args_make(kiln__exec_args *args, const kiln__job *job, kiln__reader argv,
                          const char *home, kiln__bytes extra) {
  *args = (kiln__exec_args){0};
  kiln__append(&args->defaults, extra.at, extra.size);
  add_default(&args->defaults, job, "PATH=", job->search_path);
  add_default(&args->defaults, job, "HOME=", home);
  add_default(&args->defaults, job, "TMPDIR=", home);
  /* LeakSanitizer traces its own process at exit, and fails if the process is already traced. */
  add_default(&args->defaults, job, "LSAN_OPTIONS=", "detect_leaks=0");
  add_pointers(&args->variables, kiln__read(kiln__view(&args->defaults)));
  add_pointers(&args->variables, job->env);
  add_pointers(&args->variables, job->unkeyed);
  add_pointers(&args->variables, job->secrets);
  add_pointers(&args->arguments, argv);
  args->argv = end_vector(&args->arguments);
  args->env = end_vector(&args->variables);
  return args->argv && args->env && !args->defaults.failed;
}

void kiln__exec_args_free(kiln__exec_args *args) {
  kiln__buffer_free(&args->arguments);
  kiln__buffer_free(&args->variables);
  kiln__buffer_free(&args->defaults);
}

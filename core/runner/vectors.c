#include "runner/vectors.h"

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

static bool has_variable(kiln__reader variables, const char *prefix) {
  while (kiln__more(&variables))
    if (kiln__starts(kiln__take_text(&variables), prefix)) return true;
  return false;
}

static void add_default(kiln__buffer *defaults, const kiln__job *job, const char *prefix,
                        const char *value) {
  if (has_variable(job->env, prefix) || has_variable(job->unkeyed, prefix)) return;
  kiln__buffer variable = {0};
  kiln__append(&variable, prefix, strlen(prefix));
  kiln__append(&variable, value, strlen(value));
  kiln__put_bytes(defaults, kiln__view(&variable));
  defaults->failed |= variable.failed;
  kiln__buffer_free(&variable);
}

bool kiln__vectors_make(kiln__vectors *vectors, const kiln__job *job, kiln__reader argv,
                        const char *home) {
  *vectors = (kiln__vectors){0};
  add_default(&vectors->defaults, job, "PATH=", job->search_path);
  add_default(&vectors->defaults, job, "HOME=", home);
  add_default(&vectors->defaults, job, "TMPDIR=", home);
  /* A leak check traces its own process at exit, and fails one that has a tracer already. */
  add_default(&vectors->defaults, job, "LSAN_OPTIONS=", "detect_leaks=0");
  add_pointers(&vectors->variables, kiln__read(kiln__view(&vectors->defaults)));
  add_pointers(&vectors->variables, job->env);
  add_pointers(&vectors->variables, job->unkeyed);
  add_pointers(&vectors->variables, job->secrets);
  add_pointers(&vectors->arguments, argv);
  vectors->argv = end_vector(&vectors->arguments);
  vectors->env = end_vector(&vectors->variables);
  return vectors->argv && vectors->env && !vectors->defaults.failed;
}

void kiln__vectors_free(kiln__vectors *vectors) {
  kiln__buffer_free(&vectors->arguments);
  kiln__buffer_free(&vectors->variables);
  kiln__buffer_free(&vectors->defaults);
}

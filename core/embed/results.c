/* What the host may ask of a finished job. */
#include "embed/engine.h"
#include "embed/errors.h"
#include "embed/values.h"

#include <stdlib.h>

static kiln_value *ask(kiln_job *job, const char *verb, const char *name, kiln_error **error) {
  kiln__buffer message = {0};
  if (kiln_wait(job, KILN_FOREVER, error) != KILN_OK || !job) return NULL;
  kiln__put_text(&message, verb);
  kiln__put_number(&message, job->id);
  if (name) kiln__put_text(&message, name);
  return kiln__ask(job->engine, &message, error);
}

static const kiln_value *recall(kiln_job *job, const char *verb, const char *name) {
  pthread_mutex_lock(&job->engine->guard);
  const kiln__kept *each = SLIST_FIRST(&job->kept);
  while (each && !(each->verb == verb && kiln__equal(each->name, name)))
    each = SLIST_NEXT(each, link);
  pthread_mutex_unlock(&job->engine->guard);
  return each ? each->value : NULL;
}

/* The job keeps the answer, and gives it again. */
static const kiln_value *ask_once(kiln_job *job, const char *verb, const char *output,
                                  kiln_error **error) {
  const char *name = output ? output : "";
  const kiln_value *known = job ? recall(job, verb, name) : NULL;
  kiln_value *value = known ? NULL : ask(job, verb, output, error);
  if (!value) return known;
  size_t size = strlen(name) + 1;
  kiln__kept *kept = malloc(sizeof *kept + size);
  if (!kept) {
    free(value);
    kiln__fail_for_memory(error);
    return NULL;
  }
  kept->verb = verb;
  kept->value = value;
  memcpy(kept->name, name, size);
  pthread_mutex_lock(&job->engine->guard);
  SLIST_INSERT_HEAD(&job->kept, kept, link);
  pthread_mutex_unlock(&job->engine->guard);
  return value;
}

void *kiln_symbol(kiln_job *job, const char *name, kiln_error **error) {
  kiln_value *value = ask(job, "symbol", name ? name : "", error);
  void *address = value ? value->pointer : NULL;
  free(value);
  return address;
}

const kiln_value *kiln_result(kiln_job *job, kiln_error **error) {
  return ask_once(job, "result", NULL, error);
}

const char *kiln_path(kiln_job *job, const char *output, kiln_error **error) {
  const kiln_value *value = ask_once(job, "path", output, error);
  return value ? value->text : NULL;
}

const void *kiln_bytes(kiln_job *job, const char *output, size_t *size, kiln_error **error) {
  const kiln_value *value = ask_once(job, "bytes", output, error);
  if (size) *size = value ? value->size : 0;
  return value ? value->text : NULL;
}

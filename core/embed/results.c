/* What the host may ask of a finished job. */
#include "base/files.h"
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

/* The value that the job keeps under a key. If it has none, that becomes `value`, which is
 * otherwise freed. */
static const kiln_value *keep(kiln_job *job, const char *key, kiln_value *value) {
  pthread_mutex_lock(&job->engine->guard);
  kiln_value **place = kiln__map_add(&job->kept, kiln__text(key), sizeof(kiln_value *));
  if (place && !*place) *place = value;
  const kiln_value *kept = place ? *place : NULL;
  pthread_mutex_unlock(&job->engine->guard);
  if (kept != value) free(value);
  return kept;
}

/* The job keeps the answer, and gives it again. */
static const kiln_value *ask_once(kiln_job *job, const char *verb, const char *output,
                                  kiln_error **error) {
  kiln__path key;
  kiln__join(key, verb, output ? output : "");
  const kiln_value *kept = job ? keep(job, key, NULL) : NULL;
  kiln_value *value = kept ? NULL : ask(job, verb, output, error);
  if (!value) return kept;
  kept = keep(job, key, value);
  if (!kept) kiln__fail_for_memory(error);
  return kept;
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

/* Lua is asked each time, since it verifies the output, and a rebuild may move it. */
const char *kiln_path(kiln_job *job, const char *output, kiln_error **error) {
  kiln_value *value = ask(job, "path", output, error);
  if (!value) return NULL;
  pthread_mutex_lock(&job->engine->guard);
  const void *kept = kiln__map_add(&job->paths, kiln__text(value->text), 0);
  pthread_mutex_unlock(&job->engine->guard);
  free(value);
  if (!kept) kiln__fail_for_memory(error);
  return kept ? kiln__map_key(kept).at : NULL;
}

const void *kiln_bytes(kiln_job *job, const char *output, size_t *size, kiln_error **error) {
  const kiln_value *value = ask_once(job, "bytes", output, error);
  if (size) *size = value ? value->size : 0;
  return value ? value->text : NULL;
}

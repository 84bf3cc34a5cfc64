/* A request is its backend's name, and then a verb, an option and a value for each edit. */
#include "embed/engine.h"
#include "embed/values.h"

#include <stdlib.h>
#include <unistd.h>

struct kiln_request {
  kiln__buffer edits;
  void *tag;
};

kiln_request *kiln_request_new(const char *backend) {
  kiln_request *request = calloc(1, sizeof *request);
  if (request) kiln__put_name(&request->edits, backend);
  return request;
}

static bool begin_edit(kiln_request *request, const char *verb, const char *option) {
  if (!request) return false;
  kiln__put_text(&request->edits, verb);
  kiln__put_name(&request->edits, option);
  return true;
}

void kiln_request_set(kiln_request *request, const char *option, const char *text) {
  if (begin_edit(request, "set", option)) kiln__put_name(&request->edits, text);
}

void kiln_request_add(kiln_request *request, const char *option, const char *text) {
  if (begin_edit(request, "add", option)) kiln__put_name(&request->edits, text);
}

void kiln_request_put(kiln_request *request, const char *option, const kiln_value *value) {
  if (begin_edit(request, "put", option)) kiln__put_value(&request->edits, value);
}

void kiln_request_tag(kiln_request *request, void *tag) {
  if (request) request->tag = tag;
}

void kiln_request_free(kiln_request *request) {
  if (request) kiln__buffer_free(&request->edits);
  free(request);
}

/* The folder comes last: "" if it has been deleted. */
static kiln_job *submit(kiln_engine *engine, const char *verb, kiln_request *request) {
  kiln__path folder;
  if (!request) return NULL;
  kiln__put_text(&request->edits, getcwd(folder, sizeof folder) ? folder : "");
  kiln_job *job = kiln__start_job(engine, verb, &request->edits, request->tag, false);
  kiln_request_free(request);
  return job;
}

kiln_job *kiln_submit(kiln_engine *engine, kiln_request *request) {
  return submit(engine, "submit", request);
}

kiln_job *kiln_load(kiln_engine *engine, kiln_request *request) {
  return submit(engine, "load", request);
}

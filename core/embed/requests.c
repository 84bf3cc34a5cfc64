/* Lets a host build a request without an engine, and so without a lock. A request only records the
 * edits made to it. Lua applies them after the submit, when it knows the backend's options.
 *
 *   request = the backend's name, a list of edits, the working folder
 *   edit    = a list of "set", "add" or "put", an option's name and a value */
#include "base/files.h"
#include "embed/engine.h"
#include "embed/values.h"

#include <stdlib.h>
#include <unistd.h>

struct kiln_request {
  kiln__buffer encoded;
  size_t edits; /* The start of the list of edits, which stays open until the submit. */
  void *tag;
};

kiln_request *kiln_request_new(const char *backend) {
  kiln_request *request = calloc(1, sizeof *request);
  if (!request) return NULL;
  kiln__put_required_text(&request->encoded, backend);
  request->edits = kiln__open_list(&request->encoded);
  return request;
}

/* Begins an edit, to which the caller adds the value. Returns the start of the edit's list. */
static size_t open_edit(kiln_request *request, const char *verb, const char *option) {
  size_t edit = kiln__open_list(&request->encoded);
  kiln__put_text(&request->encoded, verb);
  kiln__put_required_text(&request->encoded, option);
  return edit;
}

static void edit_with_text(kiln_request *request, const char *verb, const char *option,
                           const char *text) {
  if (!request) return;
  size_t edit = open_edit(request, verb, option);
  kiln__put_required_text(&request->encoded, text);
  kiln__close_list(&request->encoded, edit);
}

void kiln_request_set(kiln_request *request, const char *option, const char *text) {
  edit_with_text(request, "set", option, text);
}

void kiln_request_add(kiln_request *request, const char *option, const char *text) {
  edit_with_text(request, "add", option, text);
}

void kiln_request_put(kiln_request *request, const char *option, const kiln_value *value) {
  if (!request) return;
  size_t edit = open_edit(request, "put", option);
  kiln__put_value(&request->encoded, value);
  kiln__close_list(&request->encoded, edit);
}

void kiln_request_tag(kiln_request *request, void *tag) {
  if (request) request->tag = tag;
}

void kiln_request_free(kiln_request *request) {
  if (request) kiln__buffer_free(&request->encoded);
  free(request);
}

static kiln_job *submit(kiln_engine *engine, const char *verb, kiln_request *request) {
  kiln__path folder;
  if (!request) return NULL;
  kiln__close_list(&request->encoded, request->edits);
  if (getcwd(folder, sizeof folder))
    kiln__put_text(&request->encoded, folder);
  else
    kiln__put_nil(&request->encoded); /* The folder has been deleted. */
  kiln_job *job = kiln__enqueue_job(engine, verb, &request->encoded, request->tag);
  kiln_request_free(request);
  return job;
}

kiln_job *kiln_submit(kiln_engine *engine, kiln_request *request) {
  return submit(engine, "submit", request);
}

kiln_job *kiln_plan(kiln_engine *engine, kiln_request *request) {
  return submit(engine, "plan", request);
}

kiln_job *kiln_load(kiln_engine *engine, kiln_request *request) {
  return submit(engine, "load", request);
}

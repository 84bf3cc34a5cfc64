/* What Lua says to the host:
 *
 *   "finished", a job's address, and if it failed the texts of that
 *   "forks"                                                     See kiln__expect_forks.
 *   "callback", its address, its context, a list of values      The answer is 1 and a value, or 0
 *                                                               and a message. */
#include "embed/engine.h"
#include "embed/errors.h"
#include "embed/values.h"

#include <stdlib.h>

struct kiln_reply {
  kiln__buffer *text;
};

/* Set in a callback. Not _Thread_local: see base/environment.c. */
static pthread_key_t calling;
static bool has_key;

__attribute__((constructor)) static void make_key(void) {
  has_key = pthread_key_create(&calling, NULL) == 0;
}

__attribute__((destructor)) static void delete_key(void) {
  if (has_key) pthread_key_delete(calling);
}

bool kiln__may_wait(const kiln_engine *engine) {
  return !(engine && kiln__has_turn(engine)) && !(has_key && pthread_getspecific(calling));
}

static kiln__buffer *restart(kiln_reply *reply, bool ok) {
  kiln__buffer_free(reply->text);
  kiln__put_number(reply->text, ok);
  return reply->text;
}

void kiln_return(kiln_reply *reply, const kiln_value *value) {
  kiln__put_value(restart(reply, true), value);
}

void kiln_raise(kiln_reply *reply, const char *message) {
  kiln__put_name(restart(reply, false), message);
}

/* An empty answer means that memory ran out. */
static kiln__bytes call_back(kiln_engine *engine, kiln__reader in) {
  kiln_callback *callback;
  kiln_reply reply = {&engine->reply};
  kiln__take_fixed(&in, &callback, sizeof callback);
  void *context = kiln__take_address(&in);
  kiln_value *arguments = kiln__read_value(kiln__rest(in));
  if (!arguments) return kiln__text("");
  kiln_return(&reply, NULL);
  if (has_key) pthread_setspecific(calling, engine);
  callback(context, arguments->items, arguments->size, &reply);
  if (has_key) pthread_setspecific(calling, NULL);
  free(arguments);
  return reply.text->failed ? kiln__text("") : kiln__view(reply.text);
}

kiln__bytes kiln__answer_lua(void *engine, kiln__bytes message) {
  kiln__reader in = kiln__read(message);
  const char *verb = kiln__take_text(&in);
  if (kiln__equal(verb, "callback")) return call_back(engine, in);
  if (kiln__equal(verb, "forks")) {
    kiln__expect_forks();
    return kiln__text("");
  }
  kiln_job *job = kiln__take_address(&in);
  kiln__bytes failure = kiln__rest(in);
  kiln__finish_job(job, failure.size ? &failure : NULL);
  return kiln__text("");
}

static bool subscribe(kiln_engine *engine, const char *verb, const char *name,
                      kiln_callback *callback, void *context, kiln_error **error) {
  kiln__buffer message = {0};
  if (!engine || !name || !callback)
    return kiln__fail(error, "usage", "a callback needs an engine, a name and a function");
  kiln__put_text(&message, verb);
  kiln__put_text(&message, name);
  kiln__put_bytes(&message, (kiln__bytes){(const char *)&callback, sizeof callback});
  kiln__put_address(&message, context);
  kiln_value *answer = kiln__ask(engine, &message, error);
  bool ok = answer;
  free(answer);
  return ok;
}

bool kiln_define(kiln_engine *engine, const char *name, kiln_callback *callback, void *context,
                 kiln_error **error) {
  return subscribe(engine, "define", name, callback, context, error);
}

bool kiln_on(kiln_engine *engine, const char *event, kiln_callback *callback, void *context,
             kiln_error **error) {
  return subscribe(engine, "on", event, callback, context, error);
}

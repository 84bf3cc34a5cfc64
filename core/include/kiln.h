/* kiln: compile source text with real toolchains, cache the results and load them.
 *
 * Guest    kiln never exits, prints or aborts. It does not fork its host, or change its signal
 *          handlers, locale, floating-point mode or working folder. An engine has one thread, with
 *          all signals blocked, and from its first miss one child process, which the host may reap.
 * Threads  Any thread may call any function, if it has 256 KB of stack; but nothing may use an
 *          object during or after its kiln_release or kiln_close. Functions marked "enqueues" never
 *          wait for the engine. The others take turns at it, and wait while a script computes.
 * Fork     Parent and child may both go on with their engines and jobs. A fork waits for its turn.
 * Memory   What is passed in is copied, but for what a pointer or tensor points to. What is given
 *          back about a job lasts until the job is released.
 * Errors   A function that fails returns NULL, false or KILN_FAILED, and sets *error unless `error`
 *          is NULL. A request or job that is NULL, because memory ran out, may be passed on: that
 *          is reported where there is next an `error`. */
#ifndef KILN_H
#define KILN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KILN_VERSION "0.1.0"
#define KILN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_engine kiln_engine;
typedef struct kiln_request kiln_request;
typedef struct kiln_job kiln_job;

/* Errors ************************************************************************************** */

/* `kind` is "usage", "compile" and so on, as in Lua; or "script", for an error of a script's own.
 * `command` repeats a failed build in a shell. No field is NULL. */
typedef struct kiln_error {
  const char *kind, *message, *command, *log;
} kiln_error;

KILN_API void kiln_error_free(kiln_error *error);

/* Values: what passes to and from Lua ********************************************************* */

typedef enum kiln_type {
  KILN_NIL,     /* from Lua, also a function or an object */
  KILN_BOOLEAN, /* `integer` */
  KILN_INTEGER, /* `integer`. From Lua, a whole number but -0; `number` is then set too. */
  KILN_NUMBER,  /* `number` */
  KILN_TEXT,    /* `size` bytes at `text`. From Lua, a NUL follows them. */
  KILN_POINTER, /* `pointer` */
  KILN_LIST,    /* `size` values at `items` */
  KILN_TABLE,   /* `size` pairs of a key and a value at `items` */
  KILN_TENSOR,  /* To Lua: a DLTensor at `pointer`, which is read-only unless `integer` is 0 */
  KILN_JOB,     /* To Lua: the future of `job`, which releasing that would cancel */
  KILN_FLOAT,   /* To Lua: `number` as an FFI double, or float if `size` is 4. 2.0 stays a float. */
  KILN_UNSIGNED /* The bits of `integer` as an FFI uint64_t. From Lua, one of 2^63 or more. */
} kiln_type;

typedef struct kiln_value {
  kiln_type type;
  size_t size;
  int64_t integer;
  double number;
  union {
    const char *text;
    void *pointer;
    const struct kiln_value *items;
    kiln_job *job;
  };
} kiln_value;

/* The value under a key in a table. A KILN_NIL if there is none, or `table` is NULL or no table. */
KILN_API const kiln_value *kiln_get(const kiln_value *table, const char *key);

/* Engines ************************************************************************************* */

KILN_API const char *kiln_version(void);

/* `settings` is NULL, or a NULL-ended list such as "jobs=4", "plugin_path=/a:/b". Engines share
 * nothing but their cache. */
KILN_API kiln_engine *kiln_open(const char *const *settings, kiln_error **error);
/* Releases its jobs too. In a callback it does nothing. */
KILN_API void kiln_close(kiln_engine *engine);

/* Requests: one thread may use each at a time. Mistakes in them fail their jobs. *************** */

KILN_API kiln_request *kiln_request_new(const char *backend);
/* Sets an option from text, which is read as the option's type: "true", "30". */
KILN_API void kiln_request_set(kiln_request *request, const char *option, const char *text);
/* Adds an item to a list, or "KEY=VALUE" to a table. A VALUE such as "64" is a number. */
KILN_API void kiln_request_add(kiln_request *request, const char *option, const char *text);
/* Sets an option to any value: nested lists, bytes, or jobs whose outputs it uses. */
KILN_API void kiln_request_put(kiln_request *request, const char *option, const kiln_value *value);
/* Sets what kiln_tag will give for its job. */
KILN_API void kiln_request_tag(kiln_request *request, void *tag);
/* For a request that is not submitted after all. */
KILN_API void kiln_request_free(kiln_request *request);

/* Jobs **************************************************************************************** */

/* Enqueues a request, and takes it over. It gets the folder and environment of this moment. */
KILN_API kiln_job *kiln_submit(kiln_engine *engine, kiln_request *request);
/* The same, but the job also loads what it has built, so that kiln_symbol need not. */
KILN_API kiln_job *kiln_load(kiln_engine *engine, kiln_request *request);
/* Enqueues Lua text, to run as a task with the arguments as `...`. */
KILN_API kiln_job *kiln_run(kiln_engine *engine, const char *script, const kiln_value *arguments,
                            size_t count);
/* Calls what a request loads as, or a script returned; or a `member` of that, such as "add" or
 * "scale:launch". The call runs on this thread, with its GPU context, until it first has to wait.
 */
KILN_API kiln_job *kiln_call(kiln_job *job, const char *member, const kiln_value *arguments,
                             size_t count);
/* Enqueues the end of a job: cancels it if it is unfinished, and unloads its code. */
KILN_API void kiln_release(kiln_job *job);

typedef enum kiln_status { KILN_OK, KILN_FAILED, KILN_PENDING } kiln_status;
#define KILN_FOREVER (-1.0)

/* Gives KILN_PENDING, and no error, if the time passes. With KILN_FOREVER this thread may do some
 * of the engine's work, which is quickest; with a limit it never does. */
KILN_API kiln_status kiln_wait(kiln_job *job, double seconds, kiln_error **error);

/* These four wait for the job first. */

/* The address of a function or variable in a library. */
KILN_API void *kiln_symbol(kiln_job *job, const char *name, kiln_error **error);
/* What a script or call returned first. For a request, a table of its artifact's "key", "digest",
 * "outcome", "log", "seconds" and "outputs", and "not_kept" if there is a reason for that. */
KILN_API const kiln_value *kiln_result(kiln_job *job, kiln_error **error);
/* Where an output is, and what it holds, aligned as by malloc. NULL names the first. */
KILN_API const char *kiln_path(kiln_job *job, const char *output, kiln_error **error);
KILN_API const void *kiln_bytes(kiln_job *job, const char *output, size_t *size,
                                kiln_error **error);

/* For an event loop: a descriptor that is readable while kiln_next has a job to give. Only poll it.
 */
KILN_API int kiln_fd(kiln_engine *engine);
/* A job that has finished, and has been neither given before nor released; or NULL. */
KILN_API kiln_job *kiln_next(kiln_engine *engine);
KILN_API void *kiln_tag(const kiln_job *job);

/* Callbacks *********************************************************************************** */

/* A callback has the engine's turn, on any thread. It may use requests and the functions that
 * enqueue; the rest fail, for other engines too, but for kiln_wait on a finished job. It must not
 * throw or longjmp; nor wait for a thread that is forking or taking its turn, as it would if it
 * forked too. Its arguments and `reply` last until it returns. */
typedef struct kiln_reply kiln_reply;
typedef void kiln_callback(void *context, const kiln_value *arguments, size_t count,
                           kiln_reply *reply);

KILN_API void kiln_return(kiln_reply *reply, const kiln_value *value);
KILN_API void kiln_raise(kiln_reply *reply, const char *message);

/* Gives scripts a function, as kiln.host.NAME. */
KILN_API bool kiln_define(kiln_engine *engine, const char *name, kiln_callback *callback,
                          void *context, kiln_error **error);
/* Calls back with a table for each "hit", "miss", "compile", "failure", "load" or "memo"; or for
 * each "warning", whose "message" is what kiln would log. */
KILN_API bool kiln_on(kiln_engine *engine, const char *event, kiln_callback *callback,
                      void *context, kiln_error **error);

#ifdef __cplusplus
}
#endif

#endif

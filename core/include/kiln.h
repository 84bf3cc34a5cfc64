/* kiln compiles source text with real toolchains, caches the results and loads them.
 *
 * A host program opens an engine, fills in a request, and submits it to get a job. From the job it
 * takes a function's address, an output or an error, and then it releases the job. It can also run
 * Lua scripts in the engine. docs/guides/embedding.md has examples.
 *
 * Host     kiln never exits or aborts, and prints only for the setting `verbose`. It does not fork
 *          its host, or change the host's signal handlers, locale, floating-point mode or working
 *          folder. An engine has one thread, with all signals blocked. From its first cache miss it
 *          also has one child process, which the host may reap.
 * Threads  Any thread with 256 KB of stack may call any function. Nothing may use an object during
 *          or after its kiln_release or kiln_close. A function that "enqueues" never waits for the
 *          engine. The others take the engine's lock, and so they wait while a script computes.
 * Fork     Parent and child may both go on using their engines and jobs. A fork waits for the lock
 *          of every engine.
 * Memory   Arguments are copied, except for what a pointer or tensor points to. Whatever kiln
 *          returns about a job lasts until the job is released.
 * Errors   A function that fails returns NULL, false or KILN_FAILED. It sets *error unless `error`
 *          is NULL, and the host frees that with kiln_error_free. A request or job that is NULL
 *          because memory ran out may be passed on, and the next function with an `error` reports
 *          the failure. */
#ifndef KILN_H
#define KILN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KILN_VERSION "0.2.0"
#define KILN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_engine kiln_engine;
typedef struct kiln_request kiln_request;
typedef struct kiln_job kiln_job;

/* Errors ************************************************************************************** */

/* `kind` is the same as in Lua, such as "usage" or "compile". It is "script" for an error that a
 * script raised itself. For a failed build, `command` repeats the build in a shell, and `log` is
 * the toolchain's output. No field is NULL. */
typedef struct kiln_error {
  const char *kind, *message, *command, *log;
} kiln_error;

KILN_API void kiln_error_free(kiln_error *error);

/* Values ************************************************************************************** */

/* A kiln_value passes data to or from Lua. Each type uses the fields that are named beside it. */
typedef enum kiln_type {
  KILN_NIL,     /* From Lua, this also stands for a function or an object. */
  KILN_BOOLEAN, /* `integer` */
  KILN_INTEGER, /* `integer`. From Lua, any whole number except -0, with `number` set too. */
  KILN_NUMBER,  /* `number` */
  KILN_TEXT,    /* `size` bytes at `text`. From Lua, a NUL follows them. */
  KILN_POINTER, /* `pointer` */
  KILN_LIST,    /* `size` values at `items` */
  KILN_TABLE,   /* `size` pairs of a key and a value at `items` */
  KILN_TENSOR,  /* To Lua: a DLTensor at `pointer`, which is read-only unless `integer` is 0 */
  KILN_JOB,     /* To Lua: the future of `job`. Releasing the job cancels that future. */
  KILN_FLOAT,   /* To Lua: `number` as an FFI double, or float if `size` is 4. 2.0 stays a float. */
  KILN_UNSIGNED /* The bits of `integer` as an FFI uint64_t. From Lua, it is 2^63 or more. */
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

/* Returns the value under `key` in `table`. The result is a KILN_NIL if there is no such key, or if
 * `table` is NULL or is not a table. */
KILN_API const kiln_value *kiln_get(const kiln_value *table, const char *key);

/* Engines ************************************************************************************* */

/* Returns the library's version, which may differ from the KILN_VERSION of this header. */
KILN_API const char *kiln_version(void);

/* Opens an engine. `settings` is NULL, or a list that ends in NULL, of texts such as "jobs=4" and
 * "plugin_path=/a:/b". Engines share nothing but their cache. */
KILN_API kiln_engine *kiln_open(const char *const *settings, kiln_error **error);
/* Closes an engine, and releases all its jobs. In a callback it does nothing. */
KILN_API void kiln_close(kiln_engine *engine);

/* Requests ************************************************************************************ */

/* Makes an empty request for a backend, such as "c" or "cuda". Only one thread may use a request at
 * a time. A mistake in a request, such as an unknown option, makes its job fail. */
KILN_API kiln_request *kiln_request_new(const char *backend);
/* Sets an option from a text such as "true" or "30", which is parsed by the option's type. */
KILN_API void kiln_request_set(kiln_request *request, const char *option, const char *text);
/* Adds an item to a list option, or "KEY=VALUE" to a table. A VALUE such as "64" is a number. */
KILN_API void kiln_request_add(kiln_request *request, const char *option, const char *text);
/* Sets an option to any value, such as nested lists, bytes, or jobs whose outputs are inputs. */
KILN_API void kiln_request_put(kiln_request *request, const char *option, const kiln_value *value);
/* Sets what kiln_tag will return for the request's job. kiln does not use the tag. */
KILN_API void kiln_request_tag(kiln_request *request, void *tag);
/* Frees a request that will not be submitted. */
KILN_API void kiln_request_free(kiln_request *request);

/* Jobs **************************************************************************************** */

/* Enqueues a request, and frees it. The job uses the working folder and the environment that the
 * host has now. */
KILN_API kiln_job *kiln_submit(kiln_engine *engine, kiln_request *request);
/* Like kiln_submit, but the job also loads what it has built, so that kiln_symbol need not. */
KILN_API kiln_job *kiln_load(kiln_engine *engine, kiln_request *request);
/* Like kiln_submit, but the job builds nothing. Its result is a table of what the request would do,
 * as from Lua's kiln.plan, in which "text" is for printing. */
KILN_API kiln_job *kiln_plan(kiln_engine *engine, kiln_request *request);
/* Enqueues the Lua text `script`, which runs as a task and gets the `count` arguments as `...`. */
KILN_API kiln_job *kiln_run(kiln_engine *engine, const char *script, const kiln_value *arguments,
                            size_t count);
/* Calls what a request's job loads as, or what a script's job returned, and returns a new job for
 * the call. `member` is NULL, or names a function or method in that value, such as "add" or
 * "scale:launch". The call runs on this thread until it first waits, and keeps this thread's GPU.
 */
KILN_API kiln_job *kiln_call(kiln_job *job, const char *member, const kiln_value *arguments,
                             size_t count);
/* Enqueues the release of a job, which cancels the job if it is unfinished and unloads its code. */
KILN_API void kiln_release(kiln_job *job);

typedef enum kiln_status { KILN_OK, KILN_FAILED, KILN_PENDING } kiln_status;
#define KILN_FOREVER (-1.0)

/* Waits for a job for at most `seconds`. On a timeout it returns KILN_PENDING and sets no error.
 * With KILN_FOREVER this thread may do some of the engine's work, which is quickest. With a limit
 * it never does. */
KILN_API kiln_status kiln_wait(kiln_job *job, double seconds, kiln_error **error);

/* The next five functions wait for the job first, and fail if the job does. */

/* Returns the address of the function or variable `name` in the library that a job has built. */
KILN_API void *kiln_symbol(kiln_job *job, const char *name, kiln_error **error);
/* Returns the first result of a script or a call. For a request it returns a table of the
 * artifact's "key", "digest", "outcome", "log", "seconds" and "outputs". If the artifact could not
 * be cached, "not_kept" says why. */
KILN_API const kiln_value *kiln_result(kiln_job *job, kiln_error **error);
/* Returns a list of the shell commands that make the artifact of a request's job. */
KILN_API const kiln_value *kiln_commands(kiln_job *job, kiln_error **error);
/* Returns the path of the output with the name `output`. NULL names the first output. */
KILN_API const char *kiln_path(kiln_job *job, const char *output, kiln_error **error);
/* Returns an output's content, aligned as by malloc, and sets *size unless `size` is NULL. */
KILN_API const void *kiln_bytes(kiln_job *job, const char *output, size_t *size,
                                kiln_error **error);

/* Returns a descriptor for an event loop, which is readable while kiln_next has a job to return.
 * The host must only poll it, and must not read or close it. */
KILN_API int kiln_fd(kiln_engine *engine);
/* Returns a finished job that has been neither returned before nor released, or NULL. */
KILN_API kiln_job *kiln_next(kiln_engine *engine);
/* Returns the tag of the job's request, or NULL. */
KILN_API void *kiln_tag(const kiln_job *job);

/* Launches ************************************************************************************ */

typedef struct kiln_launcher kiln_launcher;

/* `grid` needs all three of its sizes, and one that is 0 launches nothing. `block` and `shared` are
 * left as zeros for a kernel that chooses its own, as those of Triton and kiln.jit do. `stream` is
 * the driver's handle, or NULL for the default stream. */
typedef struct kiln_launch_options {
  uint32_t grid[3], block[3], shared;
  void *stream;
} kiln_launch_options;

/* Waits for a job, and returns the launcher of a GPU, Triton or kiln.jit kernel, which lasts until
 * the job is released. The kernel is what the job loads as or has returned, or else the field of
 * that which `member` names. */
KILN_API kiln_launcher *kiln_bind(kiln_job *job, const char *member, kiln_error **error);
/* Launches a kernel with `count` arguments, on this thread's GPU. It returns when the kernel has
 * run on the host, or has been queued on a GPU. Lua checks the first launches with each kind of
 * arguments, and builds what they need. Later ones take no lock and allocate nothing. */
KILN_API bool kiln_launch(kiln_launcher *launcher, const kiln_launch_options *options,
                          const kiln_value *arguments, size_t count, kiln_error **error);

/* Callbacks *********************************************************************************** */

/* A callback may run on any thread, and holds its engine's lock. It may use requests and the
 * functions that enqueue. All other functions fail, for other engines too, except kiln_wait on a
 * finished job. It must not throw or longjmp. It must not wait for a thread that is forking or is
 * waiting for the lock, as it would if it forked at the same time as that thread.
 *
 * `context` is what the callback was registered with. The arguments and `reply` last until the
 * callback returns. */
typedef struct kiln_reply kiln_reply;
typedef void kiln_callback(void *context, const kiln_value *arguments, size_t count,
                           kiln_reply *reply);

/* Sets a callback's result, which is otherwise nil. */
KILN_API void kiln_return(kiln_reply *reply, const kiln_value *value);
/* Makes the call raise a Lua error with this message, once the callback has returned. */
KILN_API void kiln_raise(kiln_reply *reply, const char *message);

/* Lets scripts call `callback` as kiln.host.NAME. */
KILN_API bool kiln_define(kiln_engine *engine, const char *name, kiln_callback *callback,
                          void *context, kiln_error **error);
/* Calls `callback` with one table for each event of a kind. `event` is "hit", "miss", "compile",
 * "failure", "load", "memo", "warning" or "verbose". The last two have a "message", which kiln
 * would otherwise have printed. */
KILN_API bool kiln_on(kiln_engine *engine, const char *event, kiln_callback *callback,
                      void *context, kiln_error **error);

#ifdef __cplusplus
}
#endif

#endif

/* Engines, their jobs and their callbacks. engine.h explains the queue and the locks. */
#include "embed/engine.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/files.h"
#include "embed/errors.h"
#include "embed/job.h"
#include "embed/linking.h"
#include "embed/values.h"

#include <errno.h>
#include <fcntl.h>
#include <fenv.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DESCRIPTORS_MAX = 16, SLEEP_MAX_SECONDS = 3600, WAIT_MAX_SECONDS = 1 << 30 };

/* How long the engine's thread leaves a message in the queue, if the host is not waiting for it. */
static const double LINGER_SECONDS = 0.001;

static const char IN_CALLBACK[] = "a callback cannot wait for an engine: it may only enqueue";

/* What Lua's event loop is waiting for. */
typedef struct {
  double deadline;
  size_t count;
  int descriptors[DESCRIPTORS_MAX];
} poll_set;

/* An eventfd that is used as a flag. Knowing its state saves system calls. */
typedef struct {
  int fd;
  bool is_set;
} flag_fd;

struct kiln_engine {
  kiln__linkage linkage;
  pthread_mutex_t lua_lock, fair_lock, state_lock;
  _Atomic pthread_t lua_owner; /* The thread that runs Lua now, or 0. */
  LIST_ENTRY(kiln_engine) link;

  /* lua_lock protects these fields. */
  void *lua;
  char **environment;  /* The host's environment, as of the last message that was delivered. */
  kiln__caller caller; /* The GPUs of the thread that sent that message. */
  kiln__buffer reply;  /* The last callback's reply, or the interpreter's last failure. */

  /* state_lock protects these fields. */
  STAILQ_HEAD(, kiln__queued) queue;
  size_t unclaimed;          /* How many queued messages no thread has yet set out to deliver. */
  double queue_deadline;     /* When the engine's thread must deliver them, or INFINITY. */
  char **newest_environment; /* The host's environment, as of the last message that was queued. */
  kiln__drivers drivers;
  LIST_HEAD(, kiln_job) jobs;
  TAILQ_HEAD(, kiln_job) announced; /* The finished jobs that kiln_next has yet to return. */
  pthread_cond_t job_finished;
  poll_set awaited;
  flag_fd wake_fd;   /* Wakes the engine's thread. */
  flag_fd notify_fd; /* Tells the host that kiln_next has a job. */
  bool host_polls;   /* Whether the host has asked for notify_fd. */
  bool has_thread, is_closing;
  pthread_t thread;
};

/* Flags *************************************************************************************** */

static int new_eventfd(void) {
  return kiln__lift(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

/* The functions of this section need the state lock. The C library's read and write are not used,
 * because they would act on a thread's cancellation while it holds that lock. */
static void set_flag(flag_fd *flag, bool wanted) {
  eventfd_t count = 1;
  if (flag->is_set == wanted) return;
  flag->is_set = wanted;
  syscall(wanted ? SYS_write : SYS_read, flag->fd, &count, sizeof count);
}

static void wake(kiln_engine *engine) {
  set_flag(&engine->wake_fd, true);
}

/* Has the engine's thread deliver the queue within so many seconds. The deadline stays even if
 * another thread delivers the queue, so that a run of calls wakes the engine's thread only once. */
static void deliver_within(kiln_engine *engine, double seconds) {
  double deadline = kiln__now() + seconds;
  if (deadline >= engine->queue_deadline) return;
  engine->queue_deadline = deadline;
  wake(engine);
}

static void update_notify_fd(kiln_engine *engine) {
  set_flag(&engine->notify_fd, engine->host_polls && !TAILQ_EMPTY(&engine->announced));
}

/* The Lua lock ******************************************************************************** */

/* The settings that a thread had before it ran Lua. Lua needs the default floating-point mode, and
 * must not be cancelled. */
typedef struct {
  fenv_t floating_point;
  int cancellation;
} thread_settings;

/* This key has a value while its thread is in a callback of any engine. base/environment.c says why
 * it is not a _Thread_local variable. */
static pthread_key_t callback_key;
static bool has_callback_key;

__attribute__((constructor)) static void make_callback_key(void) {
  has_callback_key = pthread_key_create(&callback_key, NULL) == 0;
}

__attribute__((destructor)) static void delete_callback_key(void) {
  if (has_callback_key) pthread_key_delete(callback_key);
}

static bool is_running_lua(const kiln_engine *engine) {
  pthread_t owner = atomic_load_explicit(&engine->lua_owner, memory_order_relaxed);
  return pthread_equal(owner, pthread_self());
}

/* A thread that runs the engine's Lua would wait for itself. Two engines whose callbacks waited for
 * each other would deadlock. */
bool kiln__may_wait(const kiln_engine *engine) {
  if (engine && is_running_lua(engine)) return false;
  return !(has_callback_key && pthread_getspecific(callback_key));
}

static void lock_lua(kiln_engine *engine) {
  pthread_mutex_lock(&engine->fair_lock);
  pthread_mutex_lock(&engine->lua_lock);
  pthread_mutex_unlock(&engine->fair_lock);
}

/* Prepares a thread that has just taken the Lua lock to run Lua. */
static void become_owner(kiln_engine *engine, thread_settings *saved) {
  atomic_store_explicit(&engine->lua_owner, pthread_self(), memory_order_relaxed);
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &saved->cancellation);
  fegetenv(&saved->floating_point);
  fesetenv(FE_DFL_ENV);
}

static void enter_lua(kiln_engine *engine, thread_settings *saved) {
  lock_lua(engine);
  become_owner(engine, saved);
}

static bool try_enter_lua(kiln_engine *engine, thread_settings *saved) {
  if (pthread_mutex_trylock(&engine->lua_lock) != 0) return false;
  become_owner(engine, saved);
  return true;
}

static void leave_lua(kiln_engine *engine, const thread_settings *saved) {
  fesetenv(&saved->floating_point);
  atomic_store_explicit(&engine->lua_owner, 0, memory_order_relaxed);
  pthread_mutex_unlock(&engine->lua_lock);
  pthread_setcancelstate(saved->cancellation, NULL);
}

/* The end of a job **************************************************************************** */

/* Returns a job's result, for the caller to free, or NULL if memory runs out. Lua keeps a text for
 * as long as the job, so that is not copied. */
static kiln_value *result_of(kiln__ending success) {
  if (success.form == KILN__IS_ENCODED) return kiln__read_value(success.bytes);
  kiln_value *text = malloc(sizeof *text);
  if (text) *text = (kiln_value){KILN_TEXT, success.bytes.size, .text = success.bytes.at};
  return text;
}

/* A job whose result there is no memory for fails with an empty error, which says so. */
static void finish_job(kiln_job *job, kiln__ending ending) {
  kiln_engine *engine = job->engine;
  bool is_failure = ending.form == KILN__IS_FAILURE;
  bool has_result = !is_failure && (ending.form == KILN__IS_TEXT || ending.bytes.size);
  kiln_value *result = has_result ? result_of(ending) : NULL;
  pthread_mutex_lock(&engine->state_lock);
  bool is_wanted = job->status == KILN_PENDING && !job->is_released;
  if (is_wanted) {
    if (is_failure) kiln__append(&job->failure, ending.bytes.at, ending.bytes.size);
    job->result = result;
    job->status = is_failure || (has_result && !result) ? KILN_FAILED : KILN_OK;
    job->is_announced = !job->is_private;
    if (job->is_announced) TAILQ_INSERT_TAIL(&engine->announced, job, announcement);
    update_notify_fd(engine);
    if (job->is_awaited) pthread_cond_broadcast(&engine->job_finished);
  }
  pthread_mutex_unlock(&engine->state_lock);
  if (!is_wanted) free(result);
}

/* Ensures that kiln_next will not return the job. This needs the state lock. */
static void remove_announcement(kiln_job *job) {
  if (job->is_announced) TAILQ_REMOVE(&job->engine->announced, job, announcement);
  job->is_announced = false;
  update_notify_fd(job->engine);
}

static void free_queued(kiln__queued *queued) {
  kiln__buffer_free(&queued->arguments);
  free(queued->environment);
}

static void free_results(kiln__map *results) {
  kiln_value ***slots = results->count ? (kiln_value ***)kiln__map_sorted(results) : NULL;
  for (kiln_value ***slot = slots; slot && *slot; slot++) free(**slot);
  free(slots);
  kiln__map_free(results);
}

static void free_job(kiln_job *job) {
  pthread_mutex_lock(&job->engine->state_lock);
  LIST_REMOVE(job, link);
  pthread_mutex_unlock(&job->engine->state_lock);
  free(job->result);
  free_results(&job->results);
  kiln__map_free(&job->paths);
  kiln__map_free(&job->kept);
  free_queued(&job->start);
  free_queued(&job->release);
  kiln__buffer_free(&job->failure);
  free(job);
}

/* Delivering messages: the functions of this section need the Lua lock ************************ */

/* Gives Lua one message, and returns its reply, which lasts until the next message. */
static kiln__ending call_lua(kiln_engine *engine, kiln__message message) {
  kiln__ending reply;
  if (engine->linkage.interpreter->call(engine->lua, engine->environment, &message, &reply))
    return reply;
  kiln__buffer_free(&engine->reply);
  kiln__put_failure(&engine->reply, "system", reply.bytes.at);
  return (kiln__ending){KILN__IS_FAILURE, kiln__view(&engine->reply)};
}

/* Switches to the environment that a message was queued in, if that is a new one. */
static void adopt_environment(kiln_engine *engine, kiln__queued *queued) {
  if (!queued->environment) return;
  free(engine->environment);
  engine->environment = queued->environment;
  queued->environment = NULL;
  call_lua(engine, (kiln__message){.verb = "environment"});
}

/* Switches to the GPUs of the thread that sent a message, if those are others. */
static void adopt_caller(kiln_engine *engine, const kiln__caller *caller) {
  kiln__buffer notes = {0};
  if (memcmp(caller, &engine->caller, sizeof *caller) == 0) return;
  kiln__put_caller(&notes, caller);
  kiln__ending reply = call_lua(engine, (kiln__message){"caller", .arguments = &notes});
  if (reply.form != KILN__IS_FAILURE) engine->caller = *caller;
  kiln__buffer_free(&notes);
}

static kiln__queued *dequeue(kiln_engine *engine) {
  pthread_mutex_lock(&engine->state_lock);
  kiln__queued *queued = STAILQ_FIRST(&engine->queue);
  if (queued) STAILQ_REMOVE_HEAD(&engine->queue, link);
  pthread_mutex_unlock(&engine->state_lock);
  return queued;
}

static void deliver(kiln_engine *engine, kiln__queued *queued) {
  kiln_job *job = queued->job;
  kiln_job *started = queued->is_release ? NULL : job;
  adopt_environment(engine, queued);
  if (!queued->is_release) adopt_caller(engine, &queued->caller);
  kiln__ending reply =
      call_lua(engine, (kiln__message){queued->verb, job->id, started, &queued->arguments});
  kiln__buffer_free(&queued->arguments);
  if (queued->is_release)
    free_job(job);
  else if (reply.form == KILN__IS_FAILURE)
    finish_job(job, reply);
}

/* Delivers only the messages that are queued now, or other threads could keep this one busy for
 * ever. */
static void deliver_queue(kiln_engine *engine) {
  pthread_mutex_lock(&engine->state_lock);
  size_t count = engine->unclaimed;
  engine->unclaimed = 0;
  pthread_mutex_unlock(&engine->state_lock);
  while (count--) deliver(engine, dequeue(engine));
}

/* Runs one iteration of Lua's event loop, and tells the engine's thread what to wait for next. */
static void step_loop(kiln_engine *engine) {
  static const double RETRY_SECONDS = 0.1;
  kiln__ending reply = call_lua(engine, (kiln__message){.verb = "step"});
  kiln__reader in = kiln__read(reply.bytes);
  poll_set awaited = {.deadline = kiln__now()};
  if (reply.form == KILN__IS_FAILURE) {
    awaited.deadline += RETRY_SECONDS;
  } else if (!kiln__more(&in)) {
    awaited.deadline = INFINITY;
  } else {
    in = kiln__take_list(&in);
    awaited.deadline += kiln__take_number(&in);
    while (kiln__more(&in) && awaited.count < DESCRIPTORS_MAX)
      awaited.descriptors[awaited.count++] = (int)kiln__take_count(&in);
  }
  pthread_mutex_lock(&engine->state_lock);
  /* The deadline of one timer differs a little at each reading, which is no reason to wake. */
  double sooner_by = engine->awaited.deadline - awaited.deadline;
  if (sooner_by > 0 && sooner_by < LINGER_SECONDS) awaited.deadline = engine->awaited.deadline;
  bool has_changed = awaited.count || awaited.deadline < engine->awaited.deadline;
  engine->awaited = awaited;
  bool is_own_thread = engine->has_thread && pthread_equal(engine->thread, pthread_self());
  if (has_changed && !is_own_thread) wake(engine);
  pthread_mutex_unlock(&engine->state_lock);
}

/* Does all the work that is due. */
static void work(kiln_engine *engine) {
  deliver_queue(engine);
  step_loop(engine);
}

/* The engine's thread ************************************************************************* */

/* Sleeps until there is work. Returns false when the engine closes. */
static bool wait_for_work(kiln_engine *engine) {
  bool has_work = false;
  for (;;) {
    pthread_mutex_lock(&engine->state_lock);
    set_flag(&engine->wake_fd, false);
    poll_set awaited = engine->awaited;
    bool is_closing = engine->is_closing;
    double now = kiln__now();
    if (engine->queue_deadline <= now) {
      engine->queue_deadline = INFINITY;
      has_work |= engine->unclaimed > 0;
    }
    double seconds = fmin(awaited.deadline, engine->queue_deadline) - now;
    has_work |= seconds <= 0;
    pthread_mutex_unlock(&engine->state_lock);
    if (is_closing) return false;
    if (has_work) return true;

    struct pollfd polled[DESCRIPTORS_MAX + 1] = {{.fd = engine->wake_fd.fd, .events = POLLIN}};
    for (size_t i = 0; i < awaited.count; i++)
      polled[i + 1] = (struct pollfd){.fd = awaited.descriptors[i], .events = POLLIN};
    if (seconds > SLEEP_MAX_SECONDS) seconds = SLEEP_MAX_SECONDS;
    int ready = poll(polled, awaited.count + 1, (int)(seconds * 1e3) + 1);
    /* A wake-up alone is no work: it may only mean that there is a new set to wait for. */
    has_work = ready > (polled[0].revents != 0);
  }
}

static void *run_thread(void *engine) {
  thread_settings saved;
  pthread_setname_np(pthread_self(), "kiln");
  while (wait_for_work(engine)) {
    enter_lua(engine, &saved);
    work(engine);
    leave_lua(engine, &saved);
  }
  return NULL;
}

/* Starts the engine's thread if it has none, and returns whether it now has one. The thread blocks
 * all signals, so that the host's handlers run on the host's threads. This needs the state lock. */
static bool ensure_thread(kiln_engine *engine) {
  sigset_t all, before;
  if (engine->has_thread || engine->is_closing) return engine->has_thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); /* A new thread inherits its creator's mask. */
  engine->has_thread = pthread_create(&engine->thread, NULL, run_thread, engine) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return engine->has_thread;
}

/* Sending messages **************************************************************************** */

/* Returns false if there is no memory or thread for the message. The message of kiln_release
 * needs no copy of the environment, so queueing it never fails. This needs the state lock. */
static bool add_to_queue(kiln_engine *engine, kiln__queued *queued) {
  bool has_thread = ensure_thread(engine);
  if (!queued->is_release && !has_thread) return false;
  if (!queued->is_release && !kiln__is_environment(engine->newest_environment)) {
    queued->environment = kiln__copy_environment();
    if (!queued->environment) return false;
    engine->newest_environment = queued->environment;
  }
  STAILQ_INSERT_TAIL(&engine->queue, queued, link);
  engine->unclaimed++;
  return true;
}

/* Leaves the start of a job for the engine's thread to deliver. A host that polls tells kiln of no
 * wait, so its jobs start at once. */
static bool enqueue(kiln_engine *engine, kiln__queued *queued) {
  pthread_mutex_lock(&engine->state_lock);
  bool ok = add_to_queue(engine, queued);
  if (ok) deliver_within(engine, engine->host_polls ? 0 : LINGER_SECONDS);
  pthread_mutex_unlock(&engine->state_lock);
  return ok;
}

/* Delivers a message on this thread, after those that are already queued. */
static bool deliver_here(kiln_engine *engine, kiln__queued *queued) {
  thread_settings saved;
  enter_lua(engine, &saved);
  pthread_mutex_lock(&engine->state_lock);
  bool ok = add_to_queue(engine, queued);
  pthread_mutex_unlock(&engine->state_lock);
  work(engine);
  leave_lua(engine, &saved);
  return ok;
}

static kiln_value *call_for_value(kiln_engine *engine, kiln__message message, kiln_error **error) {
  kiln__ending reply = call_lua(engine, message);
  if (reply.form == KILN__IS_FAILURE) {
    kiln__fail_with(error, reply.bytes);
    return NULL;
  }
  kiln_value *value =
      (reply.form == KILN__IS_TEXT ? kiln__copy_text : kiln__read_value)(reply.bytes);
  if (!value) kiln__fail_for_memory(error);
  return value;
}

/* Delivers the queue and then a message, whose `arguments` it frees. `id` is a job's, or 0. Returns
 * Lua's reply for the caller to free, or NULL after an error. */
static kiln_value *ask(kiln_engine *engine, const char *verb, double id, kiln__buffer *arguments,
                       kiln_error **error) {
  thread_settings saved;
  kiln_value *value = NULL;
  if (arguments->failed) {
    kiln__fail_for_memory(error);
  } else if (!kiln__may_wait(engine)) {
    kiln__fail(error, "usage", IN_CALLBACK);
  } else {
    enter_lua(engine, &saved);
    deliver_queue(engine);
    value = call_for_value(engine, (kiln__message){verb, id, NULL, arguments}, error);
    step_loop(engine);
    leave_lua(engine, &saved);
  }
  kiln__buffer_free(arguments);
  return value;
}

/* Like ask, for a message that has no job and no result. Returns whether it succeeded. */
static bool tell(kiln_engine *engine, const char *verb, kiln__buffer *arguments,
                 kiln_error **error) {
  kiln_value *value = ask(engine, verb, 0, arguments, error);
  bool ok = value != NULL;
  free(value);
  return ok;
}

/* Forks *************************************************************************************** */

/* A fork takes every engine's locks, so that the child gets each engine in a consistent state. */
static pthread_mutex_t engines_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, kiln_engine) engines;

/* The fork handlers may be registered several times (see register_fork_handlers). So only the first
 * call before a fork takes the locks, and only the last call after it releases them. */
static _Atomic pthread_t forking_thread;
static int fork_depth;

static void init_condition(pthread_cond_t *condition) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(condition, &attributes);
  pthread_condattr_destroy(&attributes);
}

static void before_fork(void) {
  kiln_engine *engine;
  if (!pthread_equal(forking_thread, pthread_self())) pthread_mutex_lock(&engines_lock);
  fork_depth++;
  if (fork_depth > 1) return;
  forking_thread = pthread_self();
  LIST_FOREACH(engine, &engines, link) {
    /* A callback that forks holds its engine's Lua lock already. */
    if (!is_running_lua(engine)) lock_lua(engine);
  }
  LIST_FOREACH(engine, &engines, link) pthread_mutex_lock(&engine->state_lock);
}

static void after_fork(void) {
  kiln_engine *engine;
  fork_depth--;
  if (fork_depth > 0) return;
  forking_thread = 0;
  LIST_FOREACH(engine, &engines, link) {
    pthread_mutex_unlock(&engine->state_lock);
    if (!is_running_lua(engine)) pthread_mutex_unlock(&engine->lua_lock);
  }
  pthread_mutex_unlock(&engines_lock);
}

/* Gives the child an eventfd of its own. The number stays, because the host may be polling it. */
static void unshare_flag(flag_fd *flag) {
  int fresh = new_eventfd();
  if (fresh >= 0) {
    dup3(fresh, flag->fd, O_CLOEXEC);
    close(fresh);
  }
  flag->is_set = false;
}

/* The child gets a thread when it first uses the engine. Lua then finds that its runner is the
 * parent's, and gives the unfinished jobs to a new runner. */
static void after_fork_in_child(void) {
  kiln_engine *engine;
  LIST_FOREACH(engine, &engines, link) {
    engine->has_thread = false;
    engine->awaited = (poll_set){0};
    pthread_mutex_init(&engine->fair_lock, NULL);
    init_condition(&engine->job_finished);
    unshare_flag(&engine->wake_fd);
    unshare_flag(&engine->notify_fd);
    update_notify_fd(engine);
  }
  after_fork();
}

/* A thread that is running Lua may need a lock of another library, such as OpenMP's. If a fork took
 * that lock and then waited for the Lua lock, the two would deadlock, so kiln's handler must run
 * first. fork runs the most recently registered handler first. So this function is called again
 * whenever a kernel brings in a library that registers handlers. */
__attribute__((constructor)) static void register_fork_handlers(void) {
  pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

/* Callbacks *********************************************************************************** */

struct kiln_reply {
  kiln__buffer *encoded;
};

/* Discards any earlier reply, and returns the buffer for the new reply's value or message. */
static kiln__buffer *begin_reply(kiln_reply *reply, bool ok) {
  kiln__buffer_free(reply->encoded);
  kiln__put_boolean(reply->encoded, ok);
  return reply->encoded;
}

void kiln_return(kiln_reply *reply, const kiln_value *value) {
  kiln__put_value(begin_reply(reply, true), value);
}

void kiln_raise(kiln_reply *reply, const char *message) {
  kiln__put_required_text(begin_reply(reply, false), message);
}

/* Returns the callback's reply, which is empty if memory ran out. */
static kiln__bytes run_callback(kiln_engine *engine, kiln__bytes call) {
  kiln__reader in = kiln__read(call);
  kiln__buffer listed = {0};
  kiln_callback *callback;
  kiln_reply reply = {&engine->reply};
  kiln__take_fixed(&in, &callback, sizeof callback);
  void *context = kiln__take_address(&in);
  kiln__put_list(&listed, in);
  kiln_value *arguments = listed.failed ? NULL : kiln__read_value(kiln__view(&listed));
  kiln__buffer_free(&listed);
  if (!arguments) return kiln__text("");
  kiln_return(&reply, NULL);
  if (has_callback_key) pthread_setspecific(callback_key, engine);
  callback(context, arguments->items, arguments->size, &reply);
  if (has_callback_key) pthread_setspecific(callback_key, NULL);
  free(arguments);
  return reply.encoded->failed ? kiln__text("") : kiln__view(reply.encoded);
}

static bool register_callback(kiln_engine *engine, const char *verb, const char *name,
                              kiln_callback *callback, void *context, kiln_error **error) {
  kiln__buffer arguments = {0};
  if (!engine || !name || !callback)
    return kiln__fail(error, "usage", "a callback needs an engine, a name and a function");
  kiln__put_text(&arguments, name);
  kiln__put_bytes(&arguments, (kiln__bytes){(const char *)&callback, sizeof callback});
  kiln__put_address(&arguments, context);
  return tell(engine, verb, &arguments, error);
}

bool kiln_define(kiln_engine *engine, const char *name, kiln_callback *callback, void *context,
                 kiln_error **error) {
  return register_callback(engine, "define", name, callback, context, error);
}

bool kiln_on(kiln_engine *engine, const char *event, kiln_callback *callback, void *context,
             kiln_error **error) {
  return register_callback(engine, "on", event, callback, context, error);
}

/* Opening and closing ************************************************************************* */

static kiln_engine *new_engine(void) {
  kiln_engine *engine = calloc(1, sizeof *engine);
  if (!engine) return NULL;
  pthread_mutex_init(&engine->lua_lock, NULL);
  pthread_mutex_init(&engine->fair_lock, NULL);
  pthread_mutex_init(&engine->state_lock, NULL);
  init_condition(&engine->job_finished);
  STAILQ_INIT(&engine->queue);
  engine->queue_deadline = INFINITY;
  TAILQ_INIT(&engine->announced);
  engine->wake_fd.fd = new_eventfd();
  engine->notify_fd.fd = new_eventfd();
  pthread_mutex_lock(&engines_lock);
  LIST_INSERT_HEAD(&engines, engine, link);
  pthread_mutex_unlock(&engines_lock);
  return engine;
}

static bool start_lua(kiln_engine *engine, const char *const *settings, kiln_error **error) {
  static const kiln__upcalls UPCALLS = {finish_job, run_callback, register_fork_handlers,
                                        kiln__buffer_free};
  kiln__path reason;
  if (engine->wake_fd.fd < 0 || engine->notify_fd.fd < 0)
    return kiln__fail(error, "system", strerror(errno));
  if (!kiln__link(&engine->linkage, reason)) return kiln__fail(error, "load", reason);
  engine->lua = engine->linkage.interpreter->open(engine->linkage.prefix, &UPCALLS, engine);
  engine->environment = kiln__copy_environment();
  engine->newest_environment = engine->environment;
  if (!engine->lua || !engine->environment) return kiln__fail_for_memory(error);

  kiln__buffer arguments = {0};
  size_t list = kiln__open_list(&arguments);
  for (; settings && *settings; settings++) kiln__put_text(&arguments, *settings);
  kiln__close_list(&arguments, list);
  return tell(engine, "open", &arguments, error);
}

static void stop_thread(kiln_engine *engine) {
  pthread_mutex_lock(&engine->state_lock);
  engine->is_closing = true;
  wake(engine);
  pthread_mutex_unlock(&engine->state_lock);
  if (engine->has_thread) pthread_join(engine->thread, NULL);
}

static void close_lua(kiln_engine *engine) {
  thread_settings saved;
  enter_lua(engine, &saved);
  if (engine->lua) engine->linkage.interpreter->close(engine->lua);
  engine->lua = NULL;
  leave_lua(engine, &saved);
}

static void free_engine(kiln_engine *engine) {
  stop_thread(engine);
  close_lua(engine);
  pthread_mutex_lock(&engines_lock);
  LIST_REMOVE(engine, link);
  pthread_mutex_unlock(&engines_lock);
  for (kiln_job *job = LIST_FIRST(&engine->jobs), *next; job; job = next) {
    next = LIST_NEXT(job, link);
    free_job(job);
  }
  if (engine->wake_fd.fd >= 0) close(engine->wake_fd.fd);
  if (engine->notify_fd.fd >= 0) close(engine->notify_fd.fd);
  pthread_cond_destroy(&engine->job_finished);
  pthread_mutex_destroy(&engine->state_lock);
  pthread_mutex_destroy(&engine->fair_lock);
  pthread_mutex_destroy(&engine->lua_lock);
  kiln__buffer_free(&engine->reply);
  kiln__unlink(&engine->linkage);
  free(engine->environment);
  free(engine);
}

kiln_engine *kiln_open(const char *const *settings, kiln_error **error) {
  int cancellation;
  if (!kiln__may_wait(NULL)) {
    kiln__fail(error, "usage", IN_CALLBACK);
    return NULL;
  }
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
  kiln_engine *engine = new_engine();
  if (!engine) {
    kiln__fail_for_memory(error);
  } else if (!start_lua(engine, settings, error)) {
    free_engine(engine);
    engine = NULL;
  }
  pthread_setcancelstate(cancellation, NULL);
  return engine;
}

void kiln_close(kiln_engine *engine) {
  int cancellation;
  if (!engine || !kiln__may_wait(engine)) return;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
  free_engine(engine);
  pthread_setcancelstate(cancellation, NULL);
}

const char *kiln_version(void) {
  return KILN_VERSION;
}

/* Starting and releasing jobs ***************************************************************** */

static atomic_uint_fast64_t last_job_id;

/* Makes a job, whose first message takes over `arguments`. Returns NULL if memory runs out. The job
 * has room for the message that releases it, so that releasing it cannot fail. */
static kiln_job *new_job(kiln_engine *engine, const char *verb, kiln__buffer *arguments,
                         void *tag) {
  kiln_job *job = engine && !arguments->failed ? malloc(sizeof *job) : NULL;
  if (!job) {
    kiln__buffer_free(arguments);
    return NULL;
  }
  *job = (kiln_job){.engine = engine, .tag = tag, .status = KILN_PENDING};
  job->id = (double)++last_job_id;
  job->start = (kiln__queued){.verb = verb, .arguments = *arguments, .job = job};
  job->start.caller = kiln__note_caller(&engine->drivers, &engine->state_lock);
  job->release = (kiln__queued){.verb = "release", .job = job, .is_release = true};
  *arguments = (kiln__buffer){0};
  pthread_mutex_lock(&engine->state_lock);
  LIST_INSERT_HEAD(&engine->jobs, job, link);
  pthread_mutex_unlock(&engine->state_lock);
  return job;
}

kiln_job *kiln__enqueue_job(kiln_engine *engine, const char *verb, kiln__buffer *arguments,
                            void *tag) {
  kiln_job *job = new_job(engine, verb, arguments, tag);
  if (!job || enqueue(engine, &job->start)) return job;
  free_job(job);
  return NULL;
}

kiln_job *kiln_run(kiln_engine *engine, const char *script, const kiln_value *arguments,
                   size_t count) {
  kiln__buffer encoded = {0};
  kiln__put_required_text(&encoded, script);
  kiln__put_arguments(&encoded, arguments, count);
  return kiln__enqueue_job(engine, "run", &encoded, NULL);
}

static void fail_in_callback(kiln_job *job) {
  kiln__buffer encoded = {0};
  kiln__put_failure(&encoded, "usage", IN_CALLBACK);
  finish_job(job, (kiln__ending){KILN__IS_FAILURE, kiln__view(&encoded)});
  kiln__buffer_free(&encoded);
}

/* Starts a new job, which may be NULL, on this thread. Returns the job, or NULL if it is freed. */
static kiln_job *start_here(kiln_job *call) {
  if (!call) return NULL;
  if (!kiln__may_wait(call->engine)) {
    fail_in_callback(call);
  } else if (!deliver_here(call->engine, &call->start)) {
    free_job(call);
    return NULL;
  }
  return call;
}

kiln_job *kiln_call(kiln_job *job, const char *member, const kiln_value *arguments, size_t count) {
  kiln__buffer encoded = {0};
  if (!job) return NULL;
  kiln__put_number(&encoded, job->id);
  kiln__put_text(&encoded, member ? member : "");
  kiln__put_arguments(&encoded, arguments, count);
  return start_here(new_job(job->engine, "call", &encoded, NULL));
}

kiln_job *kiln__call_privately(kiln_engine *engine, const char *verb, kiln__buffer *arguments) {
  kiln_job *call = new_job(engine, verb, arguments, NULL);
  if (call) call->is_private = true;
  return start_here(call);
}

void kiln_release(kiln_job *job) {
  if (!job) return;
  pthread_mutex_lock(&job->engine->state_lock);
  job->is_released = true;
  remove_announcement(job);
  add_to_queue(job->engine, &job->release);
  deliver_within(job->engine, LINGER_SECONDS);
  pthread_mutex_unlock(&job->engine->state_lock);
}

/* Waiting for jobs **************************************************************************** */

static void unlock_mutex(void *mutex) {
  pthread_mutex_unlock(mutex);
}

static kiln_status status_of(kiln_job *job) {
  pthread_mutex_lock(&job->engine->state_lock);
  kiln_status status = job->status;
  pthread_mutex_unlock(&job->engine->state_lock);
  return status;
}

/* Waits for at most `seconds`, and returns the job's status. The wait is a cancellation point. */
static kiln_status await_status(kiln_job *job, double seconds) {
  kiln_engine *engine = job->engine;
  int64_t end = kiln__clock(CLOCK_MONOTONIC) + (int64_t)(seconds * 1e9);
  struct timespec deadline = {end / 1000000000, end % 1000000000};
  pthread_mutex_lock(&engine->state_lock);
  pthread_cleanup_push(unlock_mutex, &engine->state_lock);
  while (job->status == KILN_PENDING) {
    if (!ensure_thread(engine)) break;
    if (engine->unclaimed) deliver_within(engine, 0);
    if (!(seconds > 0)) break;
    job->is_awaited = true;
    if (pthread_cond_timedwait(&engine->job_finished, &engine->state_lock, &deadline) != 0) break;
  }
  pthread_cleanup_pop(false);
  kiln_status status = job->status;
  pthread_mutex_unlock(&engine->state_lock);
  return status;
}

/* Does the engine's work on this thread if Lua is free, which saves waiting for a thread switch. */
static void work_if_free(kiln_engine *engine) {
  thread_settings saved;
  if (!try_enter_lua(engine, &saved)) return;
  work(engine);
  leave_lua(engine, &saved);
}

static kiln_status fail_wait(kiln_error **error, const char *kind, const char *message) {
  kiln__fail(error, kind, message);
  return KILN_FAILED;
}

kiln_status kiln_wait(kiln_job *job, double seconds, kiln_error **error) {
  if (!job) return fail_wait(error, "system", "there was no memory or thread for a job");
  bool is_forever = seconds < 0;
  kiln_status status = status_of(job);
  if (status == KILN_PENDING) {
    if (seconds != 0 && !kiln__may_wait(job->engine)) return fail_wait(error, "usage", IN_CALLBACK);
    if (is_forever) work_if_free(job->engine);
    bool is_bounded = seconds >= 0 && seconds < WAIT_MAX_SECONDS;
    status = await_status(job, is_bounded ? seconds : WAIT_MAX_SECONDS);
  }
  if (status == KILN_PENDING && is_forever)
    return fail_wait(error, "system", "the engine cannot start its thread");
  if (status == KILN_FAILED) kiln__fail_with(error, kiln__view(&job->failure));
  return status;
}

int kiln_fd(kiln_engine *engine) {
  pthread_mutex_lock(&engine->state_lock);
  engine->host_polls = true;
  ensure_thread(engine);
  if (engine->unclaimed) deliver_within(engine, 0);
  update_notify_fd(engine);
  pthread_mutex_unlock(&engine->state_lock);
  return engine->notify_fd.fd;
}

kiln_job *kiln_next(kiln_engine *engine) {
  pthread_mutex_lock(&engine->state_lock);
  ensure_thread(engine);
  kiln_job *job = TAILQ_FIRST(&engine->announced);
  if (job) remove_announcement(job);
  pthread_mutex_unlock(&engine->state_lock);
  return job;
}

void *kiln_tag(const kiln_job *job) {
  return job ? job->tag : NULL;
}

/* The results of a job ************************************************************************ */

kiln_value *kiln__ask_about(kiln_job *job, const char *verb, const char *name, kiln_error **error) {
  kiln__buffer arguments = {0};
  if (kiln_wait(job, KILN_FOREVER, error) != KILN_OK || !job) return NULL;
  if (name) kiln__put_text(&arguments, name);
  return ask(job->engine, verb, job->id, &arguments, error);
}

/* Returns the value that the job keeps under `key`. If it has none, it keeps `value`, which may be
 * NULL. Otherwise another thread was first, and `value` is freed. */
static const kiln_value *keep_result(kiln_job *job, const char *key, kiln_value *value) {
  pthread_mutex_lock(&job->engine->state_lock);
  kiln_value **slot = kiln__map_add(&job->results, kiln__text(key), sizeof(kiln_value *));
  if (slot && !*slot) *slot = value;
  const kiln_value *kept = slot ? *slot : NULL;
  pthread_mutex_unlock(&job->engine->state_lock);
  if (kept != value) free(value);
  return kept;
}

/* Like kiln__ask_about, but the job owns the value, and returns it again to the same question. */
static const kiln_value *ask_once(kiln_job *job, const char *verb, const char *output,
                                  kiln_error **error) {
  kiln__path key;
  kiln__join(key, verb, output ? output : "");
  const kiln_value *kept = job ? keep_result(job, key, NULL) : NULL;
  if (kept) return kept;
  kiln_value *value = kiln__ask_about(job, verb, output, error);
  if (!value) return NULL;
  kept = keep_result(job, key, value);
  if (!kept) kiln__fail_for_memory(error);
  return kept;
}

void *kiln__keep(kiln_job *job, kiln__bytes key, const void *value, size_t size) {
  pthread_mutex_lock(&job->engine->state_lock);
  size_t count = job->kept.count;
  void *kept = kiln__map_add(&job->kept, key, size);
  if (kept && job->kept.count > count) memcpy(kept, value, size);
  pthread_mutex_unlock(&job->engine->state_lock);
  return kept;
}

void *kiln_symbol(kiln_job *job, const char *name, kiln_error **error) {
  kiln_value *value = kiln__ask_about(job, "symbol", name ? name : "", error);
  void *address = value ? value->pointer : NULL;
  free(value);
  return address;
}

const kiln_value *kiln_result(kiln_job *job, kiln_error **error) {
  if (kiln_wait(job, KILN_FOREVER, error) != KILN_OK || !job) return NULL;
  return job->result && kiln__may_wait(job->engine) ? job->result
                                                    : ask_once(job, "result", NULL, error);
}

const kiln_value *kiln_commands(kiln_job *job, kiln_error **error) {
  return ask_once(job, "commands", NULL, error);
}

/* Lua is asked every time, because it verifies the output, and a rebuild may move the output. */
const char *kiln_path(kiln_job *job, const char *output, kiln_error **error) {
  kiln_value *value = kiln__ask_about(job, "path", output, error);
  if (!value) return NULL;
  pthread_mutex_lock(&job->engine->state_lock);
  const void *kept = kiln__map_add(&job->paths, kiln__text(value->text), 0);
  pthread_mutex_unlock(&job->engine->state_lock);
  free(value);
  if (!kept) kiln__fail_for_memory(error);
  return kept ? kiln__map_key(kept).at : NULL;
}

const void *kiln_bytes(kiln_job *job, const char *output, size_t *size, kiln_error **error) {
  const kiln_value *value = ask_once(job, "bytes", output, error);
  if (size) *size = value ? value->size : 0;
  return value ? value->text : NULL;
}

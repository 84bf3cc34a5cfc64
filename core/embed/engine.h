/* An engine lets any thread of a host use one Lua state, which only one thread may run at a time.
 *
 * The functions of kiln.h turn into messages for Lua, which lua/kiln/front/embed/init.lua lists.
 * A function that "enqueues" adds its message to a queue and returns. The engine's own thread
 * delivers the queue and runs Lua's event loop. A function that needs a reply takes the Lua lock,
 * and delivers the queue and its own message on the caller's thread, which saves a thread switch.
 *
 * Waking the engine's thread costs more than most calls do, and a host that enqueues a message
 * often goes on to deliver it, by a wait or a call. So the thread leaves the queue alone for a
 * moment, unless the host may be waiting for it.
 *
 * There are three locks:
 *
 *   lua_lock    protects the Lua state, and is held for as long as Lua runs.
 *   fair_lock   is held while waiting for lua_lock. Waiters queue on it, so a busy thread cannot
 *               retake lua_lock at once and starve them.
 *   state_lock  protects everything else, and is held only briefly. A thread that needs both it and
 *               lua_lock takes lua_lock first. */
#pragma once

#include "base/buffer.h"
#include "kiln.h"

/* Enqueues a new job. Its message takes over `arguments`, which is left empty. Returns NULL if
 * there is no memory or thread for the job. */
kiln_job *kiln__enqueue_job(kiln_engine *engine, const char *verb, kiln__buffer *arguments,
                            void *tag);
/* Like kiln__enqueue_job, but the job starts on this thread, and kiln_next never returns it. */
kiln_job *kiln__call_privately(kiln_engine *engine, const char *verb, kiln__buffer *arguments);

/* Waits for a job, and asks Lua about it. `name` may be NULL. The caller frees the value. */
kiln_value *kiln__ask_about(kiln_job *job, const char *verb, const char *name, kiln_error **error);

/* Whether this thread may wait for an engine, which may be NULL. It may not in a callback. */
bool kiln__may_wait(const kiln_engine *engine);

/* Returns the value that a job keeps under `key` until it is released. For a new key, that is a
 * copy of the `size` bytes at `value`. Returns NULL if memory runs out. */
void *kiln__keep(kiln_job *job, kiln__bytes key, const void *value, size_t size);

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

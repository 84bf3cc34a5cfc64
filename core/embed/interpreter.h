/* The interface between libkiln, which links no Lua, and lib/kiln/interpreter.so, which does.
 * lua/kiln/front/embed/init.lua lists the messages that Lua is given. */
#pragma once

#include "base/buffer.h"
#include "kiln.h"

/* Lua calls the function `verb` with the job's id and address, if the message has them, and then
 * with the arguments. */
typedef struct {
  const char *verb;
  double id;               /* That of the job which the message is about, or 0. */
  kiln_job *job;           /* The job that the message starts, or NULL. */
  kiln__buffer *arguments; /* Items in the wire encoding, or NULL. It may be left empty. */
} kiln__message;

/* How a message or a job has ended. A text is not encoded, because that would copy it. */
typedef struct {
  enum { KILN__IS_ENCODED, KILN__IS_TEXT, KILN__IS_FAILURE } form;
  kiln__bytes bytes; /* Items in the wire encoding, a text, or an encoded error. */
} kiln__ending;

/* What Lua may ask of libkiln. */
typedef struct {
  /* Ends a job. A success with no bytes leaves the result in Lua, until the host asks for it. A
   * text must last until the job is released. */
  void (*finish)(kiln_job *job, kiln__ending ending);
  /* Takes the address of a kiln_callback, its context and its arguments, and calls it. The
   * reply is true and a value, or false and a text. It lasts until the next call. */
  kiln__bytes (*call_back)(kiln_engine *engine, kiln__bytes call);
  /* Tells libkiln that a kernel has brought in a library with handlers for a fork. */
  void (*on_fork_locks)(void);
  /* Frees a buffer of libkiln's. The interpreter may have another allocator. */
  void (*free_buffer)(kiln__buffer *buffer);
} kiln__upcalls;

typedef struct {
  /* Makes a Lua state for the installation at `prefix`. Returns NULL if memory runs out. */
  void *(*open)(const char *prefix, const kiln__upcalls *upcalls, kiln_engine *engine);
  /* Gives Lua a message. If Lua cannot reply, this returns false, and `reply` is the text of Lua's
   * error. A reply lasts until the next call. Lua uses `environment` in place of the process's,
   * which another thread may be changing. */
  bool (*call)(void *state, char **environment, const kiln__message *message, kiln__ending *reply);
  void (*close)(void *state);
} kiln__interpreter;

/* The name of the kiln__interpreter that interpreter.so exports. */
#define KILN__INTERPRETER "kiln_interpreter"

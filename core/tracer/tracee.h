/* Reads the state of a thread that has stopped for the tracer: its memory, its descriptors and its
 * mappings. If a thread hides any of these, its dependencies are unknown, so the result is marked
 * uncacheable. */
#pragma once

#include "base/procfs.h"
#include "deps/recorder.h"
#include "tracer/outcome.h"

/* How far a thread has come in a system call, as far as the tracer has seen (registers.h). */
typedef enum { KILN__BETWEEN_CALLS, KILN__FILTERED, KILN__ENTERED } kiln__call_progress;

/* What the tracer remembers about a thread from one stop to the next. */
typedef struct {
  pid_t pid;
  kiln__call_progress stage;
  uint64_t number, args[6];  /* its latest system call */
  bool wants_result;         /* The thread must stop again when that call returns. */
  bool expects_absence;      /* The recorder found nothing at the call's path. */
  uint64_t folder_stat_hash; /* the stat hash of the folder that the call lists, or 0 */
  bool sets_limit;           /* The call sets a resource limit. */
  bool uses_affinity;        /* The call may read or set its affinity, or pass that on. */
  bool uses_others_affinity; /* The call reads or sets another thread's. */
  uint64_t loader_site;      /* the instruction by which its dynamic loader opens files, or 0 */
  int fault;                 /* a fault, such as SIGSEGV, whose handler has not returned; or 0 */
} kiln__thread;

/* A stopped thread, and where to report what it does. */
typedef struct {
  kiln__thread *thread;
  kiln__recorder *recorder;
  kiln__outcome *outcome;
  uint64_t site; /* the address of the instruction that made the system call */
} kiln__stop;

/* Copies up to `size` bytes from the thread's memory into `room`, and returns how many it
 * copied. */
size_t kiln__peek_at(const kiln__stop *at, uint64_t address, void *room, size_t size);
/* Copies a NUL-terminated path from the thread's memory. Returns false if the path is unreadable or
 * too long. */
bool kiln__peek_path(const kiln__stop *at, uint64_t address, kiln__path path);
/* Gives the link in /proc for one of the thread's descriptors, or for AT_FDCWD. */
char *kiln__descriptor_link(const kiln__stop *at, int fd, kiln__path link);
/* Makes `name` absolute, relative to the thread's descriptor `folder`. The result may be in `room`.
 * It is "" if the thread's call is bound to fail. */
const char *kiln__absolute(const kiln__stop *at, int folder, const char *name, kiln__path room);
/* Calls `visit` on each file that the thread has mapped. The visitor's context is `at`, and it is
 * told which mapping contains at->site. */
void kiln__each_mapping(const kiln__stop *at, kiln__mapping_visitor *visit);

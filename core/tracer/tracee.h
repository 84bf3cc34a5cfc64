/* A thread that has stopped for its tracer, and what can be read of it. */
#pragma once

#include "base/procfs.h"
#include "deps/recorder.h"
#include "tracer/outcome.h"

/* What is remembered of a thread from one stop to the next. */
typedef struct {
  pid_t pid;
  uint64_t number, args[6];  /* of its latest call */
  bool wants_result;         /* It is to stop again when that call returns. */
  bool expects_absence;      /* The recorder found nothing at the call's path. */
  uint64_t folder_stat_hash; /* of the folder that the call lists, or 0 */
  bool sets_limit;
  uint64_t loader_site; /* the instruction by which its dynamic loader opens files, or 0 */
  int fault;            /* a signal of its own making whose handler has not returned, or 0 */
} kiln__thread;

typedef struct {
  kiln__thread *thread;
  kiln__recorder *recorder;
  kiln__outcome *outcome;
  uint64_t site; /* the instruction that made the call */
} kiln__stop;

/* Copies from the thread's memory, and returns how much could be read. */
size_t kiln__peek_at(const kiln__stop *at, uint64_t address, void *room, size_t size);
bool kiln__peek_path(const kiln__stop *at, uint64_t address, kiln__path path);
/* The link in /proc for one of its descriptors, or for AT_FDCWD. */
char *kiln__descriptor_link(const kiln__stop *at, int fd, kiln__path link);
/* What `name` means relative to a descriptor. It is "" if the call is bound to fail. */
const char *kiln__absolute(const kiln__stop *at, int folder, const char *name, kiln__path room);
/* Calls `visit` on each file that it has mapped, with `at` as the context and its site as the
 * address. */
void kiln__each_mapping(const kiln__stop *at, kiln__mapping_visitor *visit);

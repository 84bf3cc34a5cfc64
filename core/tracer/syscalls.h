/* Every system call that is known, and what the tracer does about it. One that is not here may name
 * a path, and so keeps a result out of the cache. */
#pragma once

#include "deps/recorder.h"

#include <linux/audit.h>

#if defined(__x86_64__)
#define KILN__NATIVE_ARCH AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define KILN__NATIVE_ARCH AUDIT_ARCH_AARCH64
#else
#error "watching needs this architecture's audit number"
#endif

enum { KILN__NO_ARGUMENT = -1 };

/* What a call does, if it needs a closer look than a kiln__use says. */
enum {
  KILN__OPENS = 100,
  KILN__OPENS_HOW,
  KILN__TESTS_ACCESS,
  KILN__EXECUTES,
  KILN__RENAMES_TO,
  KILN__REMOVES_FOLDER,
  KILN__UNLINKS,

  KILN__ADDRESSES,
  KILN__SENDS_MESSAGE,
  KILN__SENDS_MESSAGES,
  KILN__BINDS,
  KILN__RECEIVES,
  KILN__CHANGES_VIEW,
  KILN__SHARES_BY_KEY,
  KILN__UNSHARES,
  KILN__CLONES,
  KILN__CLONES_BY_STRUCTURE,
  KILN__SETS_USER,
  KILN__SETS_GROUP,
  KILN__FILTERS,
  KILN__TRACES,
  KILN__ALLOCATES,
  KILN__LOCKS,
  KILN__SETS_LIMIT,
  KILN__SIGNALS,
  KILN__RETURNS_FROM_HANDLER,
  KILN__FAILS,
};

/* A call that stops a process. One with two paths has two rows. */
typedef struct {
  int number;
  int action;
  int folder;    /* the argument that holds the descriptor of a folder, or of the file itself */
  int argument;  /* the one with the path or address; for an id, the last that has one */
  uint64_t bits; /* if not 0, the call stops only when that argument has one of these set */
} kiln__call_row;

extern const kiln__call_row KILN__STOPPING_CALLS[];
extern const size_t KILN__STOPPING_COUNT;
/* These name no path, and reach nothing outside the step but through descriptors that it has. */
extern const int KILN__PASSING_CALLS[];
extern const size_t KILN__PASSING_COUNT;

/* Classifies every system call that kiln knows. A passing call names no path, and runs without
 * stopping. A stopping call has rows that tell the tracer what to do about it. A call in neither
 * table might name a path, so it makes the result uncacheable. */
#pragma once

#include "deps/recorder.h"

#include <linux/audit.h>

#if defined(__x86_64__)
#define KILN__NATIVE_ARCH AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define KILN__NATIVE_ARCH AUDIT_ARCH_AARCH64
#else
#error "tracing needs this architecture's audit number"
#endif

enum { KILN__NO_ARGUMENT = -1 };

/* The actions of calls that a kiln__use alone cannot describe. Their values lie above every
 * kiln__use. paths.c handles the first group, and stops.c the second. */
enum {
  KILN__OPENS = 100,
  KILN__OPENS_HOW, /* openat2, whose flags are in a structure */
  KILN__TESTS_ACCESS,
  KILN__EXECUTES,
  KILN__RENAMES_TO, /* renameat2, whose flags say what becomes of the target */
  KILN__REMOVES_FOLDER,
  KILN__UNLINKS, /* unlinkat, which removes a file or a folder */

  KILN__ADDRESSES, /* connects or sends to a socket address */
  KILN__SENDS_MESSAGE,
  KILN__SENDS_MESSAGES,
  KILN__BINDS,
  KILN__RECEIVES,
  KILN__CHANGES_VIEW,  /* changes mounts, the root folder or namespaces */
  KILN__SHARES_BY_KEY, /* uses System V or POSIX IPC */
  KILN__UNSHARES,
  KILN__FORKS,
  KILN__CLONES,
  KILN__CLONES_BY_STRUCTURE,
  KILN__SETS_USER,
  KILN__SETS_GROUP,
  KILN__FILTERS, /* installs a seccomp listener */
  KILN__TRACES,
  KILN__ALLOCATES, /* may fail for lack of memory, processes or disk space */
  KILN__LOCKS,
  KILN__SETS_LIMIT,
  KILN__USES_AFFINITY,
  KILN__SIGNALS,
  KILN__RETURNS_FROM_HANDLER,
  KILN__FAILS, /* exits with a status other than 0 */
};

/* Describes a stopping call. A call with two paths has two rows. */
typedef struct {
  int number;
  int action;    /* a kiln__use, or one of the actions above */
  int folder;    /* the argument that holds the descriptor of a folder, or of the file itself */
  int argument;  /* the argument with the path or address, or the last with a user or group id */
  uint64_t bits; /* If not 0, the call stops only when `argument` has one of these bits set. */
} kiln__call_row;

extern const kiln__call_row KILN__STOPPING_CALLS[];
extern const size_t KILN__STOPPING_COUNT;
/* These calls name no path, and reach outside the step only through descriptors that it already
 * has. */
extern const int KILN__PASSING_CALLS[];
extern const size_t KILN__PASSING_COUNT;

/* Describes a call that matters if it is made on an inherited descriptor (descriptors.h). A call
 * with two descriptors has two rows. */
typedef struct {
  int number;
  enum { KILN__READS_DESCRIPTOR, KILN__WRITES_DESCRIPTOR, KILN__COPIES_DESCRIPTOR } action;
  int argument; /* the argument that holds the descriptor */
} kiln__descriptor_row;

extern const kiln__descriptor_row KILN__DESCRIPTOR_CALLS[];
extern const size_t KILN__DESCRIPTOR_COUNT;

/* Looks a call up in KILN__DESCRIPTOR_CALLS, and its descriptors up in /proc. */
#include "tracer/descriptors.h"

#include "tracer/syscalls.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* mmap and fcntl have other uses, which their flags and commands tell. */
static bool applies(const kiln__thread *call) {
  if (call->number == SYS_mmap) return !(call->args[3] & MAP_ANONYMOUS);
  if (call->number == SYS_fcntl)
    return call->args[1] == F_DUPFD || call->args[1] == F_DUPFD_CLOEXEC;
  return true;
}

static void note_descriptor(const kiln__stop *at, const kiln__descriptor_row *row) {
  kiln__path link;
  kiln__inherited *inherited = &at->recorder->in_place->inherited;
  int fd = (int)at->thread->args[row->argument];
  bool writes = row->action == KILN__WRITES_DESCRIPTOR;
  if (!kiln__may_be_inherited(inherited, fd) ||
      !kiln__is_inherited(inherited, kiln__descriptor_link(at, fd, link), writes))
    return;
  if (row->action == KILN__COPIES_DESCRIPTOR) {
    inherited->has_copy = true;
    at->outcome->sees_all_results = true;
  } else {
    kiln__note_inherited_use(at->recorder);
  }
}

bool kiln__note_descriptor_call(const kiln__stop *at) {
  bool is_listed = false;
  if (!at->recorder->in_place) return false;
  for (size_t i = 0; i < KILN__DESCRIPTOR_COUNT; i++) {
    if ((uint64_t)KILN__DESCRIPTOR_CALLS[i].number != at->thread->number) continue;
    is_listed = true;
    if (applies(at->thread)) note_descriptor(at, &KILN__DESCRIPTOR_CALLS[i]);
  }
  return is_listed;
}

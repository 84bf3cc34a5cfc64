/* Binds the tracer and one thread to a core. Binding only saves time, so a failure to bind is
 * ignored. Under gVisor, an affinity is only a value that the program can read back. */
#include "tracer/affinity.h"

#include "base/gvisor.h"

enum { BURST = 4 }; /* A thread is bound when it has stopped this many times in a row. */

void kiln__affinity_restore(kiln__affinity *affinity) {
  affinity->streak = 0;
  if (!affinity->bound) return;
  sched_setaffinity(affinity->bound, sizeof(cpu_set_t), &affinity->thread_cores);
  sched_setaffinity(0, sizeof(cpu_set_t), &affinity->tracer_cores);
  affinity->bound = 0;
}

static void bind_to_this_core(kiln__affinity *affinity, pid_t thread) {
  cpu_set_t one;
  int core = sched_getcpu();
  if (core < 0 || sched_getaffinity(0, sizeof one, &affinity->tracer_cores) != 0 ||
      sched_getaffinity(thread, sizeof one, &affinity->thread_cores) != 0 ||
      !CPU_ISSET((size_t)core, &affinity->thread_cores))
    return;
  CPU_ZERO(&one);
  CPU_SET((size_t)core, &one);
  if (sched_setaffinity(thread, sizeof one, &one) != 0) return;
  sched_setaffinity(0, sizeof one, &one);
  affinity->bound = thread;
}

void kiln__affinity_note_stop(kiln__affinity *affinity, const kiln__thread *thread) {
  affinity->is_off |= thread->uses_others_affinity || kiln__is_gvisor();
  if (affinity->is_off || affinity->is_shared || thread->uses_affinity) {
    kiln__affinity_restore(affinity);
    return;
  }
  affinity->streak = thread->pid == affinity->latest ? affinity->streak + 1 : 1;
  affinity->latest = thread->pid;
  if (affinity->streak != BURST || affinity->bound == thread->pid) return;
  kiln__affinity_restore(affinity);
  bind_to_this_core(affinity, thread->pid);
}

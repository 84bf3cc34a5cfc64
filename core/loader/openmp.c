/* Handles GNU's runtime by making a forked child single-threaded. LLVM's and Intel's runtimes
 * handle forks themselves once they are initialised. */
#include "loader/openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

enum { RUNTIMES_MAX = 8 };

typedef void function(void);
typedef _Atomic(function *) functions[RUNTIMES_MAX];

static functions thread_count_setters, initialisers;

/* Runs in a forked child. GNU's runtime would wait there for the forking thread's team, which stays
 * in the parent. Ending that team before the fork would lose the host's threadprivate data. */
static void use_one_thread(void) {
  for (int i = 0; i < RUNTIMES_MAX && thread_count_setters[i]; i++)
    ((void (*)(int))thread_count_setters[i])(1);
}

__attribute__((constructor)) static void install_fork_handler(void) {
  pthread_atfork(NULL, NULL, use_one_thread);
}

/* Adds a function to a set without a lock, and returns whether it was new. */
static bool add(functions set, function *added) {
  function *found = NULL;
  for (int i = 0; i < RUNTIMES_MAX && found != added; i++) {
    found = NULL;
    if (atomic_compare_exchange_strong(&set[i], &found, added)) return true;
  }
  return false;
}

static function *find(const kiln__library *library, const char *name) {
  function *found;
  *(void **)&found = dlsym(library->handle, name);
  return found;
}

bool kiln__adopt_openmp(const kiln__library *library) {
  static const char SETTER[] = "omp_set_num_threads";
  function *setter = find(library, SETTER);
  if (!setter) return false;
  kiln__retain_definer(library, SETTER); /* Its threads would outlive its code. */
  /* Only LLVM's and Intel's runtimes have this function. Any call initialises them. */
  function *initialiser = find(library, "kmp_get_stacksize");
  if (!initialiser) {
    add(thread_count_setters, setter);
    return false;
  }
  ((int (*)(void))initialiser)();
  return add(initialisers, initialiser);
}

#include "loader/openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

enum { RUNTIMES_MAX = 8 };

typedef void function(void);
typedef _Atomic(function *) functions[RUNTIMES_MAX];

static functions team_setters, starters;

/* GNU's runtime would wait for the forking thread's team, which stays in the parent. Ending that
 * team before the fork would instead cost the host its threadprivate data. */
static void work_alone(void) {
  for (int i = 0; i < RUNTIMES_MAX && team_setters[i]; i++) ((void (*)(int))team_setters[i])(1);
}

__attribute__((constructor)) static void expect_forks(void) {
  pthread_atfork(NULL, NULL, work_alone);
}

/* Whether it is new there. */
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
  /* LLVM's and Intel's look after forks themselves, from their first use. */
  function *starter = find(library, "kmp_get_stacksize");
  if (starter)
    ((int (*)(void))starter)();
  else
    add(team_setters, setter);
  return starter && add(starters, starter);
}

#include "loader/openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

enum { RUNTIMES_MAX = 8 };

typedef void team_setter(int threads);

static _Atomic(team_setter *) setters[RUNTIMES_MAX];

/* GNU's runtime would wait for the forking thread's team, which stays in the parent. Ending that
 * team before the fork would instead cost the host its threadprivate data. */
static void work_alone(void) {
  for (int i = 0; i < RUNTIMES_MAX && setters[i]; i++) setters[i](1);
}

static void remember(team_setter *setter) {
  for (int i = 0; i < RUNTIMES_MAX; i++) {
    team_setter *found = NULL;
    bool is_new = atomic_compare_exchange_strong(&setters[i], &found, setter);
    if (is_new && i == 0) pthread_atfork(NULL, NULL, work_alone);
    if (is_new || found == setter) return;
  }
}

void kiln__adopt_openmp(const kiln__library *library) {
  static const char SETTER[] = "omp_set_num_threads";
  team_setter *setter;
  *(void **)&setter = dlsym(library->handle, SETTER);
  if (!setter) return;
  kiln__pin_definer(library, SETTER); /* Its threads would outlive its code. */
  bool survives_forks = kiln__reaches_symbol(library, "__kmpc_fork_call"); /* LLVM's does. */
  if (!survives_forks) remember(setter);
}

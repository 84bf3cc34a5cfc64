#include "base/exit.h"

#include "base/files.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct chore {
  struct chore *next;
  pid_t owner;
  kiln__path folder;
} chore;

static _Atomic(chore *) chores; /* Each engine in a process has a thread of its own. */

void kiln__remove_at_exit(const char *folder) {
  chore *added = calloc(1, sizeof *added);
  if (!added) return;
  added->owner = getpid();
  kiln__format(added->folder, "%s", folder);
  while (!atomic_compare_exchange_weak(&chores, &added->next, added)) continue;
}

__attribute__((destructor)) static void do_chores(void) {
  for (chore *each = atomic_exchange(&chores, NULL), *next; each; each = next) {
    next = each->next;
    if (each->owner == getpid()) kiln__remove_tree(each->folder);
    free(each);
  }
}

/* Keeps a list of folders, which a destructor removes. */
#include "base/exit.h"

#include "base/files.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct removal {
  struct removal *next;
  pid_t owner;
  kiln__path folder;
} removal;

/* The list is atomic because each engine in a process has a thread of its own. */
static _Atomic(removal *) removals;

void kiln__remove_at_exit(const char *folder) {
  removal *added = calloc(1, sizeof *added);
  if (!added) return;
  added->owner = getpid();
  kiln__format(added->folder, "%s", folder);
  while (!atomic_compare_exchange_weak(&removals, &added->next, added)) continue;
}

__attribute__((destructor)) static void remove_folders(void) {
  removal *next = atomic_exchange(&removals, NULL);
  while (next) {
    removal *each = next;
    next = each->next;
    if (each->owner == getpid()) kiln__remove_tree(each->folder);
    free(each);
  }
}

/* Supplies the functions that kiln calls and that glibc 2.28 lacks. Only the portable build links
 * this file. Each function forwards to the system's own, if the system has one. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdlib.h>

static __typeof__(_dl_find_object) *system_find_object;
static __typeof__(posix_spawn_file_actions_addclosefrom_np) *system_close_from;

/* The definitions below are hidden, so dlsym does not find them. */
__attribute__((constructor)) static void find_system_functions(void) {
  system_find_object = dlsym(RTLD_DEFAULT, "_dl_find_object");
  system_close_from = dlsym(RTLD_DEFAULT, "posix_spawn_file_actions_addclosefrom_np");
  dlerror();
}

/* The substitute fills only the fields that kiln reads. It is slower, as dladdr1 also searches the
 * library's symbols. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int _dl_find_object(void *address, struct dl_find_object *found) {
  if (system_find_object) return system_find_object(address, found);
  Dl_info info;
  void *map = NULL;
  if (!dladdr1(address, &info, &map, RTLD_DL_LINKMAP)) return -1;
  *found = (struct dl_find_object){.dlfo_map_start = info.dli_fbase, .dlfo_link_map = map};
  return 0;
}

/* The substitute closes the descriptors that are open now. posix_spawn ignores any that has been
 * closed since, such as the listing's own. It cannot close one that is above the process's limit.
 */
int posix_spawn_file_actions_addclosefrom_np(posix_spawn_file_actions_t *actions, int first) {
  if (system_close_from) return system_close_from(actions, first);
  DIR *listing = opendir("/proc/self/fd");
  if (!listing) return errno;
  for (const struct dirent *each; (each = readdir(listing));) {
    int fd = (int)strtol(each->d_name, NULL, 10);
    if (fd >= first) posix_spawn_file_actions_addclose(actions, fd);
  }
  closedir(listing);
  return 0;
}

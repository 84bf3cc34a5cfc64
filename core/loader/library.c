/* Wraps dlopen and dlsym, and reads the dynamic section of a loaded library. */
#include "loader/library.h"

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <sys/statvfs.h>

/* Two engines may share a library. The dynamic loader's own lock already orders their loads, but a
 * host's ThreadSanitizer cannot see that lock. */
static pthread_mutex_t loading = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static bool is_on_noexec_mount(const char *path) {
  struct statvfs mount;
  return statvfs(path, &mount) == 0 && (mount.f_flag & ST_NOEXEC);
}

bool kiln__library_open(kiln__library *library, const char *path, kiln__path error) {
  /* Loading a library that was built with -ffast-math makes the thread flush denormals to zero. */
  fenv_t floating_point;
  fegetenv(&floating_point);
  pthread_mutex_lock(&loading);
  library->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  pthread_mutex_unlock(&loading);
  fesetenv(&floating_point);
  if (library->handle) return dlinfo(library->handle, RTLD_DI_LINKMAP, &library->map) == 0;
  kiln__format(error, "%.4000s", dlerror());
  if (is_on_noexec_mount(path))
    kiln__format(error, "%.3000s is on a file system mounted noexec", path);
  return false;
}

void kiln__library_close(kiln__library *library) {
  pthread_mutex_lock(&loading);
  if (library->handle) dlclose(library->handle);
  pthread_mutex_unlock(&loading);
  *library = (kiln__library){0};
}

bool kiln__is_system(const char *path) {
  if (kiln__within(path, "/usr")) path += strlen("/usr");
  return kiln__within(path, "/lib") || kiln__within(path, "/lib64");
}

uintptr_t kiln__dynamic_value(const struct link_map *map, int tag) {
  const ElfW(Dyn) *each = map->l_ld;
  while (each->d_tag != DT_NULL && each->d_tag != tag) each++;
  return each->d_tag == tag ? each->d_un.d_val : 0;
}

/* The dynamic loader relocates these addresses in place, unless the section is read-only. */
const void *kiln__dynamic_address(const struct link_map *map, int tag) {
  uintptr_t value = kiln__dynamic_value(map, tag);
  if (value && value < map->l_addr) value += map->l_addr;
  return (const void *)value; // NOLINT(*-int-to-ptr)
}

struct link_map *kiln__definer_of(void *symbol) {
  struct dl_find_object found;
  return symbol && _dl_find_object(symbol, &found) == 0 ? found.dlfo_link_map : NULL;
}

void *kiln__own_symbol(const kiln__library *library, const char *name) {
  void *symbol = dlsym(library->handle, name);
  return kiln__definer_of(symbol) == library->map ? symbol : NULL;
}

bool kiln__needs_no_library(const kiln__library *library) {
  return !kiln__dynamic_value(library->map, DT_NEEDED);
}

bool kiln__reaches_symbol(const kiln__library *library, const char *name) {
  return dlsym(library->handle, name);
}

bool kiln__mentions_symbol(const kiln__library *library, const char *name) {
  const char *strings = kiln__dynamic_address(library->map, DT_STRTAB);
  return memmem(strings, kiln__dynamic_value(library->map, DT_STRSZ), name, strlen(name) + 1);
}

void kiln__retain_definer(const kiln__library *library, const char *name) {
  struct link_map *definer = kiln__definer_of(dlsym(library->handle, name));
  void *handle = definer ? dlopen(definer->l_name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE) : NULL;
  if (handle) dlclose(handle);
}

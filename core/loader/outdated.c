/* Walks a library's DT_NEEDED entries, repeats the dynamic loader's search for each, and compares
 * the file found with the library that is loaded. */
#include "loader/outdated.h"

#include "base/map.h"
#include "loader/image.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

enum { SPELLINGS_MAX = 64 };

/* Whether a path names a C, C++ or OpenMP runtime. */
static bool is_runtime(const char *path) {
  static const char *const NAMES[] = {
      "libc.so.",    "libm.so.",   "libstdc++.so.", "libgcc_s.so.",  "ld-linux",
      "libdl.so.",   "librt.so.",  "libmvec.so.",   "libutil.so.",   "libpthread.so.",
      "libgomp.so.", "libomp.so.", "libatomic.so.", "libresolv.so.",
  };
  for (size_t i = 0; i < KILN__COUNT(NAMES); i++)
    if (kiln__starts(basename(path), NAMES[i])) return true;
  return false;
}

static bool is_exempt(const struct link_map *loaded) {
  return kiln__is_system(loaded->l_name) && is_runtime(loaded->l_name);
}

bool kiln__is_outdated(const kiln__library *library, const char *path) {
  if (!strchr(path, '/')) path = library->map->l_name; /* The dynamic loader searched for it. */
  return !(is_exempt(library->map) && kiln__is_system(path)) &&
         !kiln__is_image_of(library->map, path);
}

/* Gives the path where the dynamic loader would now find `name` for `needer`, ignoring
 * ld.so.cache. */
static bool search(const kiln__library *needer, const char *name, kiln__path path) {
  Dl_serinfo sizes;
  if (strchr(name, '/')) return !strchr(kiln__format(path, "%s", name), '$');
  if (dlinfo(needer->handle, RTLD_DI_SERINFOSIZE, &sizes) != 0) return false;
  Dl_serinfo *folders = malloc(sizes.dls_size > sizeof sizes ? sizes.dls_size : sizeof sizes);
  if (!folders) return false;
  *folders = sizes;
  unsigned count = dlinfo(needer->handle, RTLD_DI_SERINFO, folders) == 0 ? folders->dls_cnt : 0;
  bool found = false;
  for (const Dl_serpath *each = folders->dls_serpath; count-- && !found; each++)
    found = access(kiln__join(path, each->dls_name, name), F_OK) == 0;
  free(folders);
  return found;
}

/* Whether the folder of `path` is in the RUNPATH or RPATH of `needer`. */
static bool is_on_run_path(const struct link_map *needer, const char *path) {
  const char *strings = kiln__dynamic_address(needer, DT_STRTAB);
  uintptr_t offset = kiln__dynamic_value(needer, DT_RUNPATH);
  const char *folders = strings + (offset ? offset : kiln__dynamic_value(needer, DT_RPATH));
  kiln__bytes folder = kiln__parent(path);
  return memmem(folders, strlen(folders), folder.at, folder.size);
}

static bool is_in_loader_cache(const char *path) {
  kiln__buffer cache = {0};
  bool is_listed = kiln__read_file("/etc/ld.so.cache", &cache) && cache.size &&
                   memmem(cache.at, cache.size, path, strlen(path) + 1);
  kiln__buffer_free(&cache);
  return is_listed;
}

typedef struct {
  const kiln__library *root; /* the library that was asked about */
  kiln__map seen;            /* the names that have been checked */
  char *path;                /* the file that the library being checked should be */
} walk;

/* Whether the library `loaded` must be the file that the search found. Hosts and toolkits bring
 * their own copies of the system's libraries. So when one of the two files is the system's, only
 * the root library's own choice counts. The dynamic loader consults ld.so.cache before the system's
 * folders, so a library listed there is right too. */
static bool must_match(const walk *self, const kiln__library *needer, const char *loaded) {
  if (kiln__equal(self->path, loaded)) return true;
  bool is_system_file = kiln__is_system(self->path);
  if (!is_system_file && !kiln__is_system(loaded)) return true;
  if (needer != self->root || is_runtime(loaded)) return false;
  return !is_system_file || is_on_run_path(needer->map, self->path) || !is_in_loader_cache(loaded);
}

static bool needs_outdated(walk *self, const kiln__library *needer);

/* Checks `needed`, which is loaded under `name` for `needer`, and then all that it needs. */
static bool is_loaded_outdated(walk *self, const kiln__library *needer, const char *name,
                               const kiln__library *needed) {
  if (is_exempt(needed->map)) return false;
  if (!kiln__map_add(&self->seen, kiln__text(name), 0)) return false;
  bool is_found = search(needer, name, self->path);
  if (!is_found || !must_match(self, needer, needed->map->l_name))
    kiln__format(self->path, "%s", needed->map->l_name);
  return !kiln__is_image_of(needed->map, self->path) || needs_outdated(self, needed);
}

static bool is_outdated(walk *self, const kiln__library *needer, const char *name) {
  /* The root library's own needs are checked more strictly, even if they were seen before. */
  if (needer != self->root && kiln__map_find(&self->seen, kiln__text(name))) return false;
  kiln__library needed = {dlopen(name, RTLD_LAZY | RTLD_NOLOAD), NULL};
  bool is_loaded = needed.handle && dlinfo(needed.handle, RTLD_DI_LINKMAP, &needed.map) == 0;
  bool outdated = is_loaded && is_loaded_outdated(self, needer, name, &needed);
  kiln__library_close(&needed);
  return outdated;
}

static bool needs_outdated(walk *self, const kiln__library *needer) {
  const char *strings = kiln__dynamic_address(needer->map, DT_STRTAB);
  for (const ElfW(Dyn) *tag = needer->map->l_ld; strings && tag->d_tag != DT_NULL; tag++)
    if (tag->d_tag == DT_NEEDED && is_outdated(self, needer, strings + tag->d_un.d_val))
      return true;
  return false;
}

bool kiln__find_outdated(const kiln__library *library, kiln__path path) {
  walk self = {.root = library};
  self.path = path;
  bool found = needs_outdated(&self, library);
  kiln__map_free(&self.seen);
  return found;
}

static int take_count(struct dl_phdr_info *first, size_t size, void *count) {
  (void)size;
  *(unsigned long long *)count = first->dlpi_adds;
  return 1;
}

/* Returns how many objects the process has ever loaded. */
static unsigned long long loads_so_far(void) {
  unsigned long long count = 0;
  dl_iterate_phdr(take_count, &count);
  return count;
}

/* The dynamic loader treats a path with one more leading slash as a new name, and then compares
 * inodes. So each attempt adds a slash, until the library that comes back is the current file. */
bool kiln__open_current(kiln__library *library, const char *path, kiln__path error) {
  kiln__path spellings;
  size_t size = strlen(path) + 1;
  if (size > sizeof spellings - SPELLINGS_MAX) return kiln__library_open(library, path, error);
  memset(spellings, '/', SPELLINGS_MAX);
  memcpy(spellings + SPELLINGS_MAX, path, size);
  for (char *name = spellings + SPELLINGS_MAX; name > spellings; name--) {
    unsigned long long before = loads_so_far();
    if (!kiln__library_open(library, name, error)) return false;
    if (loads_so_far() != before || kiln__is_image_of(library->map, path)) return true;
    kiln__library_close(library);
  }
  kiln__format(error, "%.3000s has been replaced too often while it was loaded", path);
  return false;
}

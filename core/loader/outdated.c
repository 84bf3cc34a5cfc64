#include "loader/outdated.h"

#include "base/map.h"
#include "loader/image.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

enum { SPELLINGS_MAX = 64 };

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
  if (!strchr(path, '/')) path = library->map->l_name; /* The loader searched for it. */
  return !(is_exempt(library->map) && kiln__is_system(path)) &&
         !kiln__is_image_of(library->map, path);
}

/* Where `user` would find a library now, leaving ld.so.cache aside. */
static bool search(const kiln__library *user, const char *name, kiln__path path) {
  Dl_serinfo sizes;
  if (strchr(name, '/')) return !strchr(kiln__format(path, "%s", name), '$');
  if (dlinfo(user->handle, RTLD_DI_SERINFOSIZE, &sizes) != 0) return false;
  Dl_serinfo *folders = malloc(sizes.dls_size > sizeof sizes ? sizes.dls_size : sizeof sizes);
  if (!folders) return false;
  *folders = sizes;
  unsigned count = dlinfo(user->handle, RTLD_DI_SERINFO, folders) == 0 ? folders->dls_cnt : 0;
  bool found = false;
  for (const Dl_serpath *each = folders->dls_serpath; count-- && !found; each++)
    found = access(kiln__join(path, each->dls_name, name), F_OK) == 0;
  free(folders);
  return found;
}

static bool is_on_run_path(const struct link_map *user, const char *path) {
  const char *strings = kiln__dynamic_address(user, DT_STRTAB);
  uintptr_t offset = kiln__dynamic_value(user, DT_RUNPATH);
  const char *folders = strings + (offset ? offset : kiln__dynamic_value(user, DT_RPATH));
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
  const kiln__library *subject;
  kiln__map seen;
  char *path; /* of the file that the last library should be */
} inquiry;

/* Whether `loaded` must be the file that the search has found. Hosts and toolkits bring their own
 * copies of the system's libraries, so between those only the subject's own choice counts. The
 * loader asks ld.so.cache before it looks in the system's folders. */
static bool is_binding(const inquiry *self, const kiln__library *user, const char *loaded) {
  bool is_systems = kiln__is_system(self->path);
  if (kiln__equal(self->path, loaded) || (!is_systems && !kiln__is_system(loaded))) return true;
  if (user != self->subject || is_runtime(loaded)) return false;
  return !is_systems || is_on_run_path(user->map, self->path) || !is_in_loader_cache(loaded);
}

static bool needs_outdated(inquiry *self, const kiln__library *user);

static bool is_outdated(inquiry *self, const kiln__library *user, const char *name) {
  /* The subject's own needs are judged more strictly, so it is no excuse that they were seen. */
  if (user != self->subject && kiln__map_find(&self->seen, kiln__text(name))) return false;
  kiln__library needed = {dlopen(name, RTLD_LAZY | RTLD_NOLOAD), NULL};
  bool outdated = false;
  if (needed.handle && dlinfo(needed.handle, RTLD_DI_LINKMAP, &needed.map) == 0 &&
      !is_exempt(needed.map) && kiln__map_add(&self->seen, kiln__text(name), 0)) {
    if (!search(user, name, self->path) || !is_binding(self, user, needed.map->l_name))
      kiln__format(self->path, "%s", needed.map->l_name);
    outdated = !kiln__is_image_of(needed.map, self->path) || needs_outdated(self, &needed);
  }
  kiln__library_close(&needed);
  return outdated;
}

static bool needs_outdated(inquiry *self, const kiln__library *user) {
  const char *strings = kiln__dynamic_address(user->map, DT_STRTAB);
  for (const ElfW(Dyn) *tag = user->map->l_ld; strings && tag->d_tag != DT_NULL; tag++)
    if (tag->d_tag == DT_NEEDED && is_outdated(self, user, strings + tag->d_un.d_val)) return true;
  return false;
}

bool kiln__find_outdated(const kiln__library *library, kiln__path path) {
  inquiry self = {.subject = library};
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

static unsigned long long loads_so_far(void) {
  unsigned long long count = 0;
  dl_iterate_phdr(take_count, &count);
  return count;
}

/* The loader takes a path with one more slash for a new name, and then goes by the file's inode. */
bool kiln__open_current(kiln__library *library, const char *path, kiln__path error) {
  kiln__path spelt;
  size_t size = strlen(path) + 1;
  if (size > sizeof spelt - SPELLINGS_MAX) return kiln__library_open(library, path, error);
  memset(spelt, '/', SPELLINGS_MAX);
  for (char *name = memcpy(spelt + SPELLINGS_MAX, path, size); name > spelt; name--) {
    unsigned long long before = loads_so_far();
    if (!kiln__library_open(library, name, error)) return false;
    if (loads_so_far() != before || kiln__is_image_of(library->map, path)) return true;
    kiln__library_close(library);
  }
  kiln__format(error, "%.3000s has been replaced too often while it was loaded", path);
  return false;
}

#include "loader/outdated.h"

#include "store/memo.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

/* The kernel adds " (deleted)" to the name of a mapped file that has been replaced. */
static bool is_mapped_from(const void *address, const char *real_path) {
  kiln__buffer maps = {0};
  bool matches = !kiln__read_file("/proc/self/maps", &maps);
  kiln__append(&maps, "", 1);
  for (char *rest = maps.failed ? NULL : maps.at; rest;) {
    char *line = strsep(&rest, "\n"), *dash;
    uintptr_t start = strtoul(line, &dash, 16);
    if (*dash != '-' || start > (uintptr_t)address) break;
    const char *file = strchr(line, '/');
    matches = file && kiln__equal(file, real_path);
  }
  kiln__buffer_free(&maps);
  return matches;
}

bool kiln__is_image_of(kiln__map *verified, const struct link_map *loaded, const char *path) {
  struct stat info;
  kiln__path real;
  if (!strchr(path, '/')) path = loaded->l_name; /* The loader searched for it. */
  if (kiln__is_system(loaded->l_name) || stat(path, &info) != 0) return true;
  uint64_t *stamp = kiln__map_add(verified, kiln__text(loaded->l_name), sizeof *stamp);
  if (stamp && *stamp == kiln__stamp(&info)) return true;
  if (realpath(path, real) && !is_mapped_from(loaded->l_ld, real)) return false;
  if (stamp) *stamp = kiln__stamp(&info);
  return true;
}

/* Where `user` would find a library now, if that is a plain path or in a folder named for it. */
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
  return found && !kiln__is_system(path);
}

typedef struct {
  kiln__map *verified, seen;
  char *path;
} inquiry;

static bool needs_outdated(inquiry *self, const kiln__library *user);

static bool is_outdated(inquiry *self, const kiln__library *user, const char *name) {
  kiln__library needed = {dlopen(name, RTLD_LAZY | RTLD_NOLOAD), NULL};
  bool outdated = false;
  if (needed.handle && dlinfo(needed.handle, RTLD_DI_LINKMAP, &needed.map) == 0 &&
      !kiln__is_system(needed.map->l_name) && !kiln__map_find(&self->seen, kiln__text(name)) &&
      kiln__map_add(&self->seen, kiln__text(name), 0)) {
    if (!search(user, name, self->path)) kiln__format(self->path, "%s", needed.map->l_name);
    outdated =
        !kiln__is_image_of(self->verified, needed.map, self->path) || needs_outdated(self, &needed);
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

bool kiln__find_outdated(kiln__map *verified, const kiln__library *library, kiln__path path) {
  inquiry self = {.verified = verified};
  self.path = path;
  bool found = needs_outdated(&self, library);
  kiln__map_free(&self.seen);
  return found;
}

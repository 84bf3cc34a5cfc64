#include "inputs/declared.h"

#include "inputs/depfile.h"
#include "inputs/programs.h"

#include <stdlib.h>
#include <unistd.h>

enum { NAME_DEPTH = 4 }; /* A file may have been sought as "a/b/c/d.h", or any end of that. */

static void note(kiln__recorder *recorder, const char *path, kiln__use use) {
  kiln__note(recorder, getpid(), path, use);
}

static bool declare_child(void *recorder, const char *path, const char *name) {
  (void)name;
  kiln__declare_tree(recorder, path);
  return true;
}

void kiln__declare_tree(kiln__recorder *recorder, const char *path) {
  note(recorder, path, KILN__LISTS);
  kiln__each_in(path, declare_child, recorder);
}

static const char *absolute(kiln__path room, const char *folder, const char *name) {
  return name[0] == '/' ? name : kiln__join(room, folder, name);
}

void kiln__declare_program(kiln__recorder *recorder, const char *folder, const char *name) {
  kiln__path place, path;
  if (strchr(name, '/')) {
    note(recorder, absolute(path, folder, name), KILN__PROBES);
    return;
  }
  for (const char *rest = recorder->search_path; kiln__next_folder(&rest, place);) {
    struct stat info;
    note(recorder, kiln__join(path, place, name), KILN__PROBES);
    if (stat(path, &info) == 0 && S_ISREG(info.st_mode) && access(path, X_OK) == 0) return;
  }
}

bool kiln__declare_depfile(kiln__recorder *recorder, const char *folder, const char *name,
                           kiln__use use, kiln__buffer *files) {
  kiln__buffer text = {0}, names = {0};
  kiln__path room;
  bool ok = kiln__read_file(kiln__join(room, folder, name), &text);
  kiln__parse_depfile(kiln__view(&text), &names);
  for (kiln__reader in = kiln__read(kiln__view(&names)); kiln__more(&in);) {
    const char *path = absolute(room, folder, kiln__take_text(&in));
    note(recorder, path, use);
    if (!kiln__within(path, recorder->before.store->root)) kiln__put_text(files, path);
  }
  ok = ok && !names.failed && !files->failed;
  kiln__buffer_free(&text);
  kiln__buffer_free(&names);
  return ok;
}

static void probe_ends(kiln__recorder *recorder, const char *folder, const char *file) {
  kiln__path path;
  const char *end = file + strlen(file);
  for (int depth = 0; depth < NAME_DEPTH && (end = memrchr(file, '/', (size_t)(end - file)));
       depth++)
    note(recorder, kiln__join(path, folder, end + 1), KILN__PROBES);
}

/* Not all of /usr: projects are often built in /usr/src or /usr/local. */
static bool is_toolchains(const char *file) {
  static const char *const FOLDERS[] = {"/usr/include", "/usr/bin", "/usr/lib",
                                        "/usr/lib64",   "/lib",     "/lib64"};
  for (size_t i = 0; i < KILN__COUNT(FOLDERS); i++)
    if (kiln__within(file, FOLDERS[i])) return true;
  return false;
}

void kiln__declare_shadows(kiln__recorder *recorder, kiln__reader files, kiln__reader search) {
  kiln__map places = {0};
  bool ok = true;
  while (kiln__more(&search)) ok &= kiln__map_add(&places, kiln__take_bytes(&search), 0) != NULL;
  for (kiln__reader in = files; kiln__more(&in);) {
    const char *file = kiln__take_text(&in);
    if (!is_toolchains(file)) ok &= kiln__map_add(&places, kiln__parent(file), 0) != NULL;
  }
  void **folders = kiln__map_sorted(&places);
  if (!ok || !folders) kiln__doubt(recorder, "the recorder", "ran out of memory");
  for (void **folder = folders; folder && *folder; folder++)
    for (kiln__reader in = files; kiln__more(&in);)
      probe_ends(recorder, kiln__map_key(*folder).at, kiln__take_text(&in));
  free(folders);
  kiln__map_free(&places);
}

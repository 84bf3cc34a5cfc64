/* Walks a scratch folder without following its links. */
#include "runner/scratch.h"

#include <unistd.h>

enum { NAMES_MAX = 12, LIST_BYTES_MAX = 1000 };

typedef struct {
  size_t folder_size; /* A path's name in the scratch folder begins after this many bytes. */
  kiln__reader staged;
  kiln__buffer names;
  size_t listed, unlisted;
} listing;

static bool is_staged(kiln__reader staged, const char *name) {
  while (kiln__more(&staged)) {
    kiln__reader file = kiln__take_list(&staged);
    if (kiln__equal(kiln__take_text(&file), name)) return true;
  }
  return false;
}

static void add_name(listing *list, const char *name) {
  if (list->listed == NAMES_MAX || list->names.size > LIST_BYTES_MAX) {
    list->unlisted++;
    return;
  }
  if (list->listed) kiln__append(&list->names, ", ", 2);
  kiln__append(&list->names, name, strlen(name));
  list->listed++;
}

static bool list_node(void *context, const char *path, const char *last_name) {
  listing *list = context;
  struct stat info;
  (void)last_name;
  if (lstat(path, &info) != 0 || S_ISLNK(info.st_mode)) return true;
  const char *name = path + list->folder_size;
  if (is_staged(list->staged, name)) return true;
  if (S_ISDIR(info.st_mode))
    kiln__each_in(path, list_node, list);
  else
    add_name(list, name);
  return true;
}

char *kiln__list_written(kiln__path text, const char *folder, kiln__reader staged) {
  listing list = {.folder_size = strlen(folder) + 1, .staged = staged};
  kiln__each_in(folder, list_node, &list);
  kiln__bytes names = list.listed ? kiln__view(&list.names) : kiln__text("nothing");
  if (list.unlisted)
    kiln__format(text, "%.*s and %zu more", (int)names.size, names.at, list.unlisted);
  else
    kiln__format(text, "%.*s", (int)names.size, names.at);
  kiln__buffer_free(&list.names);
  return text;
}

static bool copy_node(void *folder, const char *from, const char *name) {
  kiln__path to, target;
  struct stat info;
  if (lstat(from, &info) != 0) return true;
  kiln__join(to, folder, name);
  if (S_ISREG(info.st_mode))
    kiln__copy_tree(from, to);
  else if (S_ISDIR(info.st_mode) && mkdir(to, 0777) == 0)
    kiln__each_in(from, copy_node, to);
  else if (kiln__read_link(from, target))
    (void)!symlink(target, to);
  return true;
}

void kiln__copy_scratch(const char *work, const char *home, const char *to) {
  if (!kiln__empty_folder(to)) return;
  copy_node((void *)to, work, "work");
  copy_node((void *)to, home, "home");
}

/* Finds kiln-cc's tree; see tree.h. */
#include "cli/cc/tree.h"

#include <unistd.h>

/* Trying each version of Python 3 is quicker than listing a folder as large as conda's lib. */
enum { OLDEST_PYTHON = 11, NEWEST_PYTHON = 49 };

/* Several Pythons may share a prefix, each with its own version of kiln. The one that installed
 * this copy has a kiln-cc of the same size. */
static bool has_program(const char *tree, off_t size) {
  kiln__path path;
  struct stat info;
  return stat(kiln__join(path, tree, "bin/kiln-cc"), &info) == 0 && info.st_size == size;
}

static bool find_in_package(const char *prefix, off_t size, kiln__path tree) {
  static const struct {
    const char *libraries, *packages;
  } LAYOUTS[] = {{"lib", "site-packages"}, {"lib", "dist-packages"}, {"lib64", "site-packages"}};
  if (has_program(kiln__join(tree, prefix, "kiln/tree"), size)) return true; /* pip's --target */
  for (int version = OLDEST_PYTHON; version <= NEWEST_PYTHON; version++) {
    for (size_t i = 0; i < sizeof LAYOUTS / sizeof *LAYOUTS; i++) {
      kiln__format(tree, "%s/%s/python3.%d/%s/kiln/tree", prefix, LAYOUTS[i].libraries, version,
                   LAYOUTS[i].packages);
      if (has_program(tree, size)) return true;
    }
  }
  return false;
}

bool kiln__find_tree(kiln__path tree) {
  kiln__path prefix, path;
  struct stat program;
  if (!kiln__read_link("/proc/self/exe", prefix)) return false;
  prefix[kiln__parent(prefix).size] = '\0';
  if (prefix[0]) prefix[kiln__parent(prefix).size] = '\0';
  if (access(kiln__join(path, prefix, "lib/kiln/modules.pack"), F_OK) == 0) {
    kiln__format(tree, "%s", prefix);
    return true;
  }
  return stat("/proc/self/exe", &program) == 0 && find_in_package(prefix, program.st_size, tree);
}

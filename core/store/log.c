#include "store/log.h"

#include <fcntl.h>
#include <unistd.h>

bool kiln__log(const kiln__store *store, const char *kind, const char *name, kiln__bytes text) {
  kiln__path logs, folder, path;
  if (!kiln__store_mkdir(store, kiln__join(logs, store->root, "logs")) ||
      !kiln__store_mkdir(store, kiln__join(folder, logs, kind)))
    return false;
  int fd = kiln__store_create(store, kiln__join(path, folder, name));
  if (fd < 0) return false;
  bool written = fcntl(fd, F_SETFL, O_APPEND) == 0 && kiln__write_all(fd, text);
  return close(fd) == 0 && written;
}

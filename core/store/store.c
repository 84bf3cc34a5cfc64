/* Opens the store, and wraps each transaction with the checks and repairs that it needs. */
#include "store/store.h"

#include "base/gvisor.h"
#include "base/spawn.h"
#include "store/layout.h"
#include "store/trust.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { REPAIR_SECONDS = 120, ATTEMPTS = 20 };

bool kiln__store_mkdir(const kiln__store *store, const char *path) {
  return kiln__make_folder(path, store->mode);
}

int kiln__store_create(const kiln__store *store, const char *path) {
  return kiln__open_or_create(path, store->mode);
}

/* A store that a group shares gets the cache folder's group, which its files then inherit. */
static bool make_layout(const kiln__store *store, gid_t group) {
  kiln__path path;
  bool is_new = access(store->root, F_OK) != 0;
  if (is_new && kiln__store_mkdir(store, store->root) && (store->mode & S_ISGID)) {
    if (chown(store->root, (uid_t)-1, group) == 0) chmod(store->root, store->mode);
  }
  return kiln__store_mkdir(store, kiln__join(path, store->root, "objects")) &&
         kiln__store_mkdir(store, kiln__join(path, store->root, "live"));
}

/* Creates the cache folder if it `may_create`, and sets store->root and store->mode from it. `info`
 * receives the cache folder's stat. */
static bool locate(kiln__store *store, const char *folder, bool may_create, struct stat *info) {
  kiln__path real;
  if (!realpath(folder, real)) {
    if (!may_create || !kiln__make_parents(kiln__join(real, folder, ""), 0700)) return false;
    if (!realpath(folder, real)) return false;
  }
  kiln__join(store->root, real[1] ? real : "", "v1");
  kiln__path inside; /* The stat of "FOLDER/." fails unless FOLDER is a folder. */
  if (stat(kiln__join(inside, real, "."), info) != 0) return false;
  store->mode = (info->st_mode & 0775) | S_IRWXU | (info->st_mode & S_IWGRP ? S_ISGID : 0);
  return true;
}

static void open_presence_filter(kiln__store *store) {
  kiln__path path;
  kiln__join(path, store->root, "roster");
  int fd = store->writable ? kiln__store_create(store, path)
                           : kiln__lift(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  kiln__presence_set_file(&store->presence, fd);
}

static bool try_to_set_up(kiln__store *store, const char *folder) {
  struct stat info;
  kiln__path live;
  if (!locate(store, folder, true, &info)) return false;
  if (!kiln__is_trusted(store->root)) {
    errno = EPERM;
    return false;
  }
  bool is_helper = !store->helper[0]; /* The process that started the helper has checked already. */
  if (!is_helper && !kiln__may_be_store(store->root)) {
    errno = ENOTEMPTY;
    return false;
  }
  /* A read-only mode is honoured even for root, whom the kernel would let write. */
  errno = EACCES;
  store->writable = (info.st_mode & 0222) && make_layout(store, info.st_gid);
  kiln__join(live, store->root, "live");
  if (store->writable) store->writable = kiln__liveness_enter(&store->liveness, live, store->mode);
  int error = errno;
  open_presence_filter(store);
  errno = error;
  return true;
}

/* Retries, because someone who is deleting the cache may remove what has just been created. */
static bool set_up(kiln__store *store, const char *folder) {
  for (int attempt = 1;; attempt++) {
    bool is_open = try_to_set_up(store, folder);
    if (is_open && store->writable) return true;
    if (errno != ENOENT || attempt == ATTEMPTS) return is_open;
  }
}

/* Older releases of gVisor have no boot id. */
static void read_boot(kiln__store *store) {
  kiln__buffer name = {0};
  kiln__read_file("/proc/sys/kernel/random/boot_id", &name);
  if (name.size >= sizeof store->boot) memcpy(store->boot, name.at, sizeof store->boot - 1);
  int64_t sandbox = name.size ? 0 : kiln__gvisor_id();
  if (sandbox) (void)snprintf(store->boot, sizeof store->boot, "%jd", (intmax_t)sandbox);
  kiln__buffer_free(&name);
}

bool kiln__store_open(kiln__store *store, const char *folder, const char *helper) {
  memset(store, 0, sizeof *store);
  store->presence.fd = -1;
  kiln__format(store->helper, "%s", helper);
  read_boot(store);
  return set_up(store, folder);
}

/* Gives the path of the link that names the boot which last used the index, and its two targets. */
static void read_boot_link(const kiln__store *store, kiln__path link, kiln__path last,
                           kiln__path now) {
  kiln__format(now, "boot-%s", store->boot);
  kiln__read_link(kiln__join(link, store->root, "boot"), last);
}

bool kiln__store_reopen(kiln__store *store, const char *folder) {
  struct stat info;
  kiln__path link, last, now;
  store->presence.fd = -1;
  if (!locate(store, folder, false, &info) || !kiln__is_trusted(store->root)) return false;
  read_boot(store);
  read_boot_link(store, link, last, now);
  store->writable =
      (info.st_mode & 0222) && faccessat(AT_FDCWD, store->root, W_OK, AT_EACCESS) == 0;
  store->is_reopened = true;
  return store->writable && kiln__equal(last, now);
}

/* Checks before each use that the store is still there. A deleted cache is created again. A cache
 * that someone else has put in its place goes through the same checks as at opening. */
static bool is_usable(kiln__store *store, kiln__access access) {
  kiln__path folder;
  if (!store->writable) return access == KILN__READ;
  if (store->is_reopened && access == KILN__READ) return true;
  if (store->is_reopened) kiln__index_close(&store->index); /* It was mapped only for reading. */
  store->is_reopened = false;
  if (kiln__liveness_check(&store->liveness)) return true;
  bool usable =
      set_up(store, kiln__store_folder(store, folder)) && (store->writable || access == KILN__READ);
  store->writable = true; /* After a failure, the next use tries again. */
  return usable;
}

bool kiln__scratch(kiln__store *store, kiln__path folder) {
  return is_usable(store, KILN__WRITE) &&
         kiln__store_mkdir(store, kiln__liveness_folder(&store->liveness, folder));
}

char *kiln__store_folder(const kiln__store *store, kiln__path folder) {
  return kiln__format(folder, "%.*s/", (int)kiln__parent(store->root).size, store->root);
}

void kiln__store_close(kiln__store *store) {
  kiln__index_close(&store->index);
  kiln__presence_set_file(&store->presence, -1);
  kiln__liveness_leave(&store->liveness);
  store->writable = false;
}

size_t kiln__pin(kiln__store *store, kiln__digest key) {
  return kiln__liveness_pin(&store->liveness, key);
}

void kiln__unpin(kiln__store *store, size_t pin) {
  kiln__liveness_unpin(&store->liveness, pin);
}

void kiln__store_repair(kiln__store *store) {
  kiln__path folder;
  store->repairs++;
  if (!store->writable || !store->helper[0]) return;
  const char *argv[] = {store->helper, "repair", kiln__store_folder(store, folder), NULL};
  kiln__spawned helper;
  if (kiln__spawn(&helper, argv, -1)) kiln__reap(&helper, REPAIR_SECONDS);
}

/* Nothing is synced, so after a power cut the index may hold pages of different ages. */
static void repair_after_reboot(kiln__store *store) {
  kiln__path link, last, now;
  read_boot_link(store, link, last, now);
  if (kiln__equal(last, now)) return;
  if (last[0]) {
    kiln__store_repair(store);
    store->repairs--; /* This repair was only a precaution, so no damage is reported. */
  }
  unlink(link);
  (void)!symlink(now, link);
}

static void repair_after_crash(void *store) {
  kiln__store_repair(store);
}

void kiln__store_sweep(kiln__store *store) {
  kiln__liveness_sweep(&store->liveness, repair_after_crash, store);
}

void kiln__store_recover(kiln__store *store) {
  if (!store->writable) return;
  repair_after_reboot(store);
  kiln__store_sweep(store);
}

bool kiln__begin(kiln__store *store, kiln__access access) {
  if (!is_usable(store, access)) return false;
  bool may_write = store->writable && !store->is_reopened;
  kiln__index_config config = {store->root, store->mode, may_write, &store->liveness};
  if (kiln__index_begin(&store->index, config, access)) return true;
  if (!store->index.damaged) return false;
  kiln__store_repair(store);
  return kiln__index_begin(&store->index, config, access);
}

bool kiln__end(kiln__store *store) {
  bool ok = kiln__index_end(&store->index);
  if (store->index.damaged) kiln__store_repair(store);
  return ok;
}

bool kiln__store_get(kiln__store *store, kiln__table table, kiln__digest key, kiln__buffer *value) {
  kiln__bytes stored;
  if (!kiln__begin(store, KILN__READ)) return false;
  bool found = kiln__get(&store->index, table, kiln__raw(&key), &stored);
  if (found) kiln__append(value, stored.at, stored.size);
  return kiln__end(store) && found;
}

bool kiln__store_put(kiln__store *store, kiln__table table, kiln__digest key, kiln__bytes value) {
  if (!kiln__begin(store, KILN__WRITE)) return false;
  kiln__put(&store->index, table, kiln__raw(&key), value);
  return kiln__end(store);
}

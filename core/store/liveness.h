/* Processes that share a store must know which of them are alive, what each is using, and whether
 * one died inside LMDB. So each process that can write keeps a liveness file in v1/live, and holds
 * flock on it. Unlike a process id, the lock works across PID namespaces and dies with its holder.
 *
 *   live/NAME     the liveness file; NAME is 32 random hexadecimal digits
 *   live/NAME.d/  the process's scratch folder
 *
 *   file   = header pin...
 *   header = 16 bytes: the first is 1 while the process is inside LMDB, and the rest are unused
 *   pin    = a 16-byte cache key that eviction must spare, or 16 zeros where a pin was released
 *
 * Every field has a fixed offset, so a change is one pwrite and needs no further lock. The file
 * ends after the last byte that was written, so it may be empty or have only one byte. */
#pragma once

#include "base/files.h"
#include "base/hash.h"
#include "base/map.h"

/* This process's liveness file. The structure starts as {0}. */
typedef struct {
  pid_t owner; /* the process that made the file, or 0 when there is no file */
  int fd;
  mode_t mode; /* the store's permissions */
  dev_t device;
  ino_t inode;
  size_t written;      /* how many bytes of `keys` have reached the file */
  kiln__buffer keys;   /* the pins, as the file should have them after its header */
  kiln__buffer vacant; /* the offset in `keys` of each released pin, as a size_t */
  kiln__hex name;
  kiln__path folder; /* v1/live */
} kiln__liveness;

/* Makes and locks a new liveness file in `folder`, with the pins that this process already has. */
bool kiln__liveness_enter(kiln__liveness *self, const char *folder, mode_t mode);
/* Deletes the file and the scratch folder, and releases every pin. */
void kiln__liveness_leave(kiln__liveness *self);
/* Writes any pins that the file lacks. Returns false if the file has been deleted or moved. */
bool kiln__liveness_check(kiln__liveness *self);
/* Records whether this process is inside LMDB. */
void kiln__liveness_mark(kiln__liveness *self, bool inside_index);
/* Gives the path of this process's scratch folder, which may not exist yet. */
char *kiln__liveness_folder(const kiln__liveness *self, kiln__path folder);
/* Deletes the files and scratch folders of dead processes. Before deleting the file of a process
 * that died inside LMDB, it calls `repair`. */
void kiln__liveness_sweep(const kiln__liveness *self, void (*repair)(void *), void *context);
/* Whether `name` is 32 hexadecimal digits followed by `suffix`, as every name in live/ is. */
bool kiln__is_liveness_name(const char *name, const char *suffix);

/* These implement kiln__pin and kiln__unpin, which store.h describes. */
size_t kiln__liveness_pin(kiln__liveness *self, kiln__digest key);
void kiln__liveness_unpin(kiln__liveness *self, size_t pin);
/* Adds to `keys` every key that a live process has pinned. */
bool kiln__pinned_keys(const kiln__liveness *self, kiln__map *keys);

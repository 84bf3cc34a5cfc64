/* Finds the GPU drivers of a process and asks them about a thread, as callers.h describes. */
#include "embed/callers.h"

#include "base/files.h"
#include "base/wire.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

/* A driver's library is the one that its variable names, or else any whose name has its prefix. */
static const struct {
  const char *variable, *prefix, *functions[KILN__DRIVER_FUNCTIONS];
} DRIVERS[] = {
    [KILN__CUDA] = {"KILN_CUDA_DRIVER",
                    "libcuda.so",
                    {"cuCtxGetCurrent", "cuCtxGetId", "cuCtxGetDevice"}},
    [KILN__HIP] = {"KILN_ROCM_DRIVER", "libamdhip64", {"hipGetDevice", "hsa_system_get_info"}},
};

typedef struct {
  kiln__drivers drivers;
  bool has_begun;
  const char *named[KILN__DRIVER_COUNT]; /* What each driver's variable says. */
  kiln__path paths[KILN__DRIVER_COUNT];  /* Each is empty unless a new driver may be there. */
} search;

static const char *name_of(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}

/* This is called for each loaded library, and ends the search at once if none is new. */
static int visit(struct dl_phdr_info *library, size_t size, void *opaque) {
  search *self = opaque;
  (void)size;
  if (!self->has_begun) {
    if (library->dlpi_adds == self->drivers.loads) return 1;
    self->has_begun = true;
    self->drivers.loads = library->dlpi_adds;
    for (int i = 0; i < KILN__DRIVER_COUNT; i++) {
      const char *named = getenv(DRIVERS[i].variable);
      self->named[i] = named && *named ? named : NULL;
      self->paths[i][0] = '\0';
    }
  }
  const char *name = name_of(library->dlpi_name);
  for (int i = 0; i < KILN__DRIVER_COUNT; i++) {
    const char *named = self->named[i];
    bool matches =
        kiln__starts(name, DRIVERS[i].prefix) || (named && kiln__equal(name, name_of(named)));
    if (matches && !self->drivers.functions[i][0])
      kiln__format(self->paths[i], "%s", named ? named : library->dlpi_name);
  }
  return 0;
}

/* Finds all of a driver's functions or none. The library is never closed, so they stay valid. */
static void bind(int driver, const char *path, void **functions) {
  void *found[KILN__DRIVER_FUNCTIONS] = {0};
  void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return;
  for (int i = 0; i < KILN__DRIVER_FUNCTIONS && DRIVERS[driver].functions[i]; i++) {
    found[i] = dlsym(library, DRIVERS[driver].functions[i]);
    if (found[i]) continue;
    dlclose(library);
    return;
  }
  memcpy((void *)functions, (void *)found, sizeof found);
}

/* dlopen may wait for another thread's constructors, so it is called without the lock. */
static kiln__drivers find_drivers(kiln__drivers *drivers, pthread_mutex_t *lock) {
  search self; /* Its paths are left uninitialised, because they are large. */
  self.has_begun = false;
  pthread_mutex_lock(lock);
  self.drivers = *drivers;
  dl_iterate_phdr(visit, &self);
  pthread_mutex_unlock(lock);
  if (!self.has_begun) return self.drivers;

  for (int i = 0; i < KILN__DRIVER_COUNT; i++)
    if (self.paths[i][0]) bind(i, self.paths[i], self.drivers.functions[i]);
  pthread_mutex_lock(lock);
  if (self.drivers.loads > drivers->loads) *drivers = self.drivers;
  pthread_mutex_unlock(lock);
  return self.drivers;
}

/* Before cuInit these functions only fail. */
static int64_t ask_cuda(void *const *functions, uint64_t *context, uint64_t *id) {
  int (*get_context)(uint64_t *) = (int (*)(uint64_t *))functions[0];
  int (*get_id)(void *, uint64_t *) = (int (*)(void *, uint64_t *))functions[1];
  int (*get_device)(int *) = (int (*)(int *))functions[2];
  int device;
  if (get_context(context) == 0 && *context && get_id(NULL, id) == 0 && get_device(&device) == 0)
    return device;
  *context = 0;
  *id = 0;
  return KILN__NO_DEVICE;
}

/* Any call would start HIP, which a later fork would not survive. So the HSA runtime under it is
 * asked first, for its version. Until that has started, every thread is on device 0. */
static int64_t ask_hip(void *const *functions) {
  enum { HSA_VERSION_MAJOR = 0 };
  int (*get_device)(int *) = (int (*)(int *))functions[0];
  int (*get_info)(int, void *) = (int (*)(int, void *))functions[1];
  uint16_t version;
  int device;
  return get_info(HSA_VERSION_MAJOR, &version) == 0 && get_device(&device) == 0 ? device : 0;
}

kiln__caller kiln__note_caller(kiln__drivers *drivers, pthread_mutex_t *lock) {
  kiln__drivers found = find_drivers(drivers, lock);
  kiln__caller caller = {0};
  for (int i = 0; i < KILN__DRIVER_COUNT; i++) {
    void *const *functions = found.functions[i];
    kiln__gpu_note *note = &caller.gpus[i];
    if (!functions[0]) continue;
    note->driver = (uintptr_t)functions[0];
    note->device = i == KILN__CUDA ? ask_cuda(functions, &note->context, &note->context_id)
                                   : ask_hip(functions);
  }
  return caller;
}

void kiln__put_caller(kiln__buffer *out, const kiln__caller *caller) {
  size_t list = kiln__open_list(out);
  for (const kiln__gpu_note *note = caller->gpus; note < caller->gpus + KILN__DRIVER_COUNT;
       note++) {
    if (!note->driver) continue;
    size_t item = kiln__open_list(out);
    kiln__put_number(out, (double)note->driver);
    kiln__put_number(out, (double)note->context);
    kiln__put_number(out, (double)note->device);
    kiln__close_list(out, item);
  }
  kiln__close_list(out, list);
}

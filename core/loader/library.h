/* Loads shared libraries and looks up their symbols. It wraps dlopen so that loading a kernel
 * leaves the host's floating-point mode alone, and so that a failure names its real cause. */
#pragma once

#include "base/files.h"

#include <link.h>

typedef struct {
  void *handle;
  struct link_map *map;
} kiln__library;

/* Loads a library, binding all its symbols now and exporting none to other libraries. On failure
 * `error` receives the message. */
bool kiln__library_open(kiln__library *library, const char *path, kiln__path error);
void kiln__library_close(kiln__library *library);
/* Returns a symbol that the library itself defines, or NULL. dlsym would also search the libraries
 * that it needs. */
void *kiln__own_symbol(const kiln__library *library, const char *name);
/* Whether the library needs no other library, not even the C library. */
bool kiln__needs_no_library(const kiln__library *library);
/* Whether the library, or one that it needs, defines a symbol. */
bool kiln__reaches_symbol(const kiln__library *library, const char *name);
/* Whether the library itself defines or uses a symbol. */
bool kiln__mentions_symbol(const kiln__library *library, const char *name);
/* Finds the library that defines a symbol for `library`, and keeps it loaded for the life of the
 * process. */
void kiln__retain_definer(const kiln__library *library, const char *name);

/* The rest serve the checks in this folder. These two read a tag of the ELF dynamic section, and
 * return 0 or NULL if the tag is absent. */
uintptr_t kiln__dynamic_value(const struct link_map *map, int tag);
const void *kiln__dynamic_address(const struct link_map *map, int tag);
/* Returns the loaded object that contains an address, or NULL. */
struct link_map *kiln__definer_of(void *symbol);
/* Whether a path is in one of the system's library folders. */
bool kiln__is_system(const char *path);

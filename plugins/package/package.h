/* The package @PACKAGE@, made by kiln. Call PACKAGE_open first. */
#ifndef KILN_PACKAGE_PACKAGE_H
#define KILN_PACKAGE_PACKAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* All packages of one format share these. */
#ifndef KILN_PACKAGE_FORMAT
#define KILN_PACKAGE_FORMAT 1

typedef struct {
  const char *name;
  const void *data; /* Aligned to 64. NULL while the package is closed, unless it is linked in. */
  void *writable;   /* The same, if it may be changed; or NULL. */
  size_t size;
  const char *type; /* Such as "fp32"; or NULL. */
  size_t rank;
  const int64_t *shape;
} kiln_package_constant;

/* One function of a GPU kernel, for one architecture. */
typedef struct {
  const char *kernel, *function, *arch;
  const void *data; /* For cuModuleLoadData or hipModuleLoadData. A NUL follows it. */
  size_t size;
  const char *symbol, *signature;
  size_t parameter_count;
  const int64_t *parameter_sizes;
  unsigned block[3];   /* Zeros, if the program is to choose. */
  unsigned shared;     /* Bytes of dynamic shared memory. */
  unsigned cluster;    /* Blocks in a cluster. Multiply the grid's x by it. */
  size_t scratch;      /* Bytes for each block, for Triton's last parameter but one. */
  bool cooperative;    /* Whether it needs a cooperative launch. */
  const char *details; /* All that Triton says of it, as JSON; or "". */
} kiln_package_image;

typedef struct {
  const char *kernel, *backend, *key, *target;
} kiln_package_origin;

typedef struct {
  const char *name, *value;
  size_t size; /* Of the value, which may hold NULs. */
} kiln_package_note;

typedef struct {
  int format;
  const char *name, *kiln_version;
  const kiln_package_constant *constants;
  size_t constant_count;
  const kiln_package_image *images;
  size_t image_count;
  const kiln_package_origin *origins;
  size_t origin_count;
  const kiln_package_note *metadata;
  size_t metadata_count;
} kiln_package;

#elif KILN_PACKAGE_FORMAT != 1
#error "packages of different formats cannot be included in one file"
#endif

/* Checks that this CPU runs the kernels, and maps the constants that are not linked in. `folder`
 * has the file of constants; NULL means that of the library, or of the program that it is in.
 * Returns NULL, or what is wrong. Only this and PACKAGE_close are unsafe among threads. */
const char *PACKAGE_open(const char *folder);
void PACKAGE_close(void);

/* Each returns NULL if there is none. */
const kiln_package_constant *PACKAGE_constant(const char *name);
const char *PACKAGE_metadata(const char *name);
/* The best for a device such as "sm_86" or "gfx90a:xnack-". A NULL `function` means the first. */
const kiln_package_image *PACKAGE_image(const char *kernel, const char *function,
                                        const char *device);

const kiln_package *PACKAGE_contents(void);

/* @DECLARATIONS@ */

#ifdef __cplusplus
}
#endif
#endif

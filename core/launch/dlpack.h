/* DLPack is the C interface through which array libraries share tensors. This header declares the
 * parts of version 1.3 that kiln uses, because the dlpack.h of distributions is older. */
#pragma once

#include <stdint.h>

/* Types of device. */
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3 };
enum { DL_ROCM = 10, DL_ROCM_HOST = 11, DL_CUDA_MANAGED = 13 };
/* Type codes. DL_OTHER is kiln's own, for an element that DLPack cannot describe. */
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_HANDLE = 3, DL_BFLOAT = 4, DL_COMPLEX = 5 };
enum { DL_BOOL = 6, DL_OTHER = 255 };
/* The major version that kiln reads, and a flag of dl_versioned. */
enum { DL_MAJOR = 1, DL_READ_ONLY = 1 };

typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} dl_type;

typedef struct {
  void *data;
  int32_t device_type, device_id, rank;
  dl_type type;
  int64_t *shape, *strides; /* These count elements. With no strides, it is contiguous. */
  uint64_t byte_offset;
} dl_tensor;

/* What producers exported before version 1. */
typedef struct dl_managed {
  dl_tensor tensor;
  void *context;
  void (*deleter)(struct dl_managed *);
} dl_managed;

typedef struct dl_versioned {
  uint32_t major, minor;
  void *context;
  void (*deleter)(struct dl_versioned *);
  uint64_t flags;
  dl_tensor tensor;
} dl_versioned;

/* A Python type's __dlpack_c_exchange_api__. */
typedef struct {
  uint32_t major, minor;
  void *previous, *allocate;
  int (*from_object)(void *object, dl_versioned **out);
  void *to_object, *borrow;
  int (*work_stream)(int32_t device_type, int32_t device_id, void **out);
} dl_exchange;

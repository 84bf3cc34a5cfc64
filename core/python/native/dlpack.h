/* The parts of DLPack 1.3's ABI that are used here. Distributions' dlpack.h predate them. */
#pragma once

#include <stdint.h>

enum { DL_CPU = 1, DL_CUDA_HOST = 3, DL_ROCM_HOST = 11, DL_CUDA_MANAGED = 13 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_COMPLEX = 5, DL_BOOL = 6 };
enum { DL_OTHER = 255, DL_MAJOR = 1, DL_READ_ONLY = 1 };

typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} dl_type;

typedef struct {
  void *data;
  int32_t device_type, device_id, rank;
  dl_type type;
  int64_t *shape, *strides; /* in elements; with no strides, it is dense */
  uint64_t byte_offset;
} dl_tensor;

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

/* How a type's __dlpack_c_exchange_api__ begins. */
typedef struct {
  uint32_t major, minor;
  void *previous, *allocate;
  int (*from_object)(void *object, dl_versioned **out);
} dl_exchange;

/* The stand-in's libcuda. Device 0 is an sm_90, and device 1 an sm_80. */
#include "gpu_driver.h"

#if __has_include(<cuda.h>) /* The linter may have no toolkit. */
#include <cuda.h>
#include <elf.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEPTH_MAX = 8, SHARED_DEFAULT = 48 << 10, SHARED_MAX = 227 << 10 };

struct CUctx_st {
  unsigned long long id; /* zero once destroyed */
  int device;
};

static const int ARCHS[] = {90, 80};
static struct CUctx_st primaries[] = {{1, 0}, {2, 1}}, made[DEPTH_MAX];
/* Each thread has a stack of contexts, which starts empty (cuCtxSetCurrent). */
static _Thread_local struct {
  CUcontext stack[DEPTH_MAX];
  int depth;
} thread;
#define CURRENT thread.stack[thread.depth]
#define ID (CURRENT ? CURRENT->id : 0)
/* Work needs a current context, in which nothing has faulted. */
#define WORK(...) (gpu_fault ? gpu_fault : ID ? NOTE(__VA_ARGS__) : CUDA_ERROR_INVALID_CONTEXT)

static unsigned long long last_id = 2;

/* What all work fails with from now on. Tests set it too. */
int gpu_fault;

static inline const void *pointer_of(CUdeviceptr memory) {
  return (const void *)memory; /* NOLINT(performance-no-int-to-ptr) */
}

static void after_fork(void) {
  gpu_fault = CUDA_ERROR_NOT_INITIALIZED;
}

/* For tests: a new context, made current. It takes the address of one that was destroyed. */
CUcontext gpu_new_context(int device) {
  CUcontext context = made;
  if (!gpu_claim(device)) return NULL;
  while (context->id) context++;
  *context = (struct CUctx_st){++last_id, device};
  return CURRENT = context;
}

CUresult cuCtxDestroy(CUcontext context) {
  if (CURRENT == context) CURRENT = NULL;
  return context->id = 0;
}
CUresult cuInit(unsigned flags) {
  pthread_atfork(NULL, NULL, after_fork);
  return gpu_settings.devices ? NOTE("%u", flags) : GPU_NO_DEVICE;
}
CUresult cuDriverGetVersion(int *version) {
  return *version = gpu_settings.version, 0;
}
CUresult cuDeviceGetCount(int *count) {
  return *count = gpu_settings.devices, 0;
}
CUresult cuDeviceGet(CUdevice *device, int index) {
  return *device = index, 0;
}
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  return snprintf(name, size, "Stand-in %d", getenv("GPU_ALIKE") ? 0 : device), 0;
}
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  return *bytes = (8ULL + device) << 30, 0;
}

CUresult cuGetErrorName(CUresult status, const char **name) {
  static char text[32];
  snprintf(text, sizeof text, "STATUS_%d", status);
  return *name = text, 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = ARCHS[device] / 10, 0;
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = ARCHS[device] % 10, 0;
  if (which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) return *value = SHARED_MAX, 0;
  return *value = 0, 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  if (!gpu_claim(device)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  if (!primaries[device].id) primaries[device].id = ++last_id;
  return *context = &primaries[device], NOTE("%d", device);
}
CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return primaries[device].id = 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) {
  return *context = CURRENT, 0;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return CURRENT = context, 0;
}
CUresult cuCtxGetDevice(CUdevice *device) {
  if (!CURRENT) return CUDA_ERROR_INVALID_CONTEXT;
  return *device = CURRENT->device, 0;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return thread.stack[++thread.depth] = context, 0;
}
CUresult cuCtxPopCurrent(CUcontext *context) {
  return *context = thread.stack[thread.depth--], 0;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
  if (gpu_fault == CUDA_ERROR_NOT_INITIALIZED) return gpu_fault;
  *id = context ? context->id : ID;
  return *id ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSynchronize(void) {
  return UNLESS_CAPTURING(THEN(WORK("%llu", ID), gpu_sync(ID)));
}
CUresult cuMemAlloc(CUdeviceptr *memory, size_t bytes) {
  return *memory = (CUdeviceptr)gpu_new(ID, 0), UNLESS_CAPTURING(WORK("%zu", bytes));
}
CUresult cuMemFree(CUdeviceptr memory) {
  return UNLESS_CAPTURING(WORK("%#llx", memory));
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  return THEN(WORK("%#llx %p %zu %p", to, from, bytes, stream),
              gpu_copy(ID, stream, pointer_of(to), NULL));
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return THEN(WORK("%p %#llx %zu %p", to, from, bytes, stream),
              gpu_copy(ID, stream, NULL, pointer_of(from)));
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return THEN(WORK("%#llx %#llx %zu %p", to, from, bytes, stream),
              gpu_copy(ID, stream, pointer_of(to), pointer_of(from)));
}
CUresult cuMemsetD8Async(CUdeviceptr memory, unsigned char value, size_t bytes, CUstream stream) {
  return WORK("%#llx %d %zu %p", memory, value, bytes, stream);
}
CUresult cuStreamGetId(CUstream stream, unsigned long long *id) {
  return *id = stream == CU_STREAM_PER_THREAD ? (uintptr_t)&thread : (uintptr_t)stream, 0;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return THEN(ID ? 0 : CUDA_ERROR_INVALID_CONTEXT, gpu_is_capturing(ID, stream, (int *)status));
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return gpu_begin_capture(ID, stream, mode);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  return *graph = NULL, NOTE("%p", stream), gpu_end_capture();
}
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  gpu_object *object = gpu_new(ID, 0);
  object->is_blocking = !(flags & CU_STREAM_NON_BLOCKING);
  return *stream = (CUstream)object, WORK("%u", flags);
}
CUresult cuStreamDestroy(CUstream stream) {
  return WORK("%p", stream);
}
CUresult cuStreamSynchronize(CUstream stream) {
  return UNLESS_CAPTURING(THEN(WORK("%p", stream), gpu_sync_stream(ID, stream)));
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return THEN(WORK("%p %p %u", stream, event, flags), gpu_await(ID, stream, event));
}
CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return *event = gpu_new(ID, 0), WORK("%u", flags);
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (gpu_is_foreign(stream, ID)) return GPU_WRONG_CONTEXT;
  return THEN(WORK("%p %p", event, stream), gpu_record(ID, stream, event));
}
CUresult cuEventDestroy(CUevent event) {
  return WORK("%p", event);
}
CUresult cuEventSynchronize(CUevent event) {
  return UNLESS_CAPTURING(THEN(WORK("%p", event), gpu_sync_event(event)));
}
#undef cuEventElapsedTime /* Drivers before 12.8 have only this first version, and all keep it. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent from, CUevent to) {
  return *milliseconds = 250, WORK("%p %p", from, to);
}

/* For tests: whether the driver's compiler rejects all PTX. */
int gpu_refuses_ptx;

/* cuda.h has relocatable code go through cuLinkAddData and cuLinkComplete, and gives this status
 * for a link that "failed to resolve". Only a relocatable cubin has symbols that no driver
 * supplies. */
static bool is_relocatable(const void *image) {
  Elf64_Ehdr header;
  if (!gpu_elf_flags(image)) return false;
  memcpy(&header, image, sizeof header);
  return header.e_type == ET_REL;
}

/* A cubin has its architecture in the first byte of its flags, or from ABI 8 on in the second. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  unsigned flags = gpu_elf_flags(image), abi = ((const unsigned char *)image)[EI_ABIVERSION];
  unsigned arch = (flags >> (abi >= 8 ? 8 : 0)) & 0xff;
  if (!ID) return CUDA_ERROR_INVALID_CONTEXT;
  if (!flags && gpu_settings.version < CUDA_VERSION) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  if (gpu_settings.version / 1000 < CUDA_VERSION / 1000) return GPU_BAD_IMAGE;
  if (flags && (int)arch != ARCHS[CURRENT->device]) return GPU_WRONG_ARCH;
  if (is_relocatable(image)) return CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND;
  if (!flags && gpu_refuses_ptx) return CUDA_ERROR_INVALID_PTX;
  return *module = gpu_new(ID, 0), NOTE("%llu", ID);
}

/* By CUjit_option in cuda.h, the log's size is the option's value itself, and counts the NUL. */
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
  CUresult status = cuModuleLoadData(module, image);
  char *log = NULL;
  size_t size = 0;
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER) log = values[i];
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) size = (uintptr_t)values[i];
  }
  if (log && status == CUDA_ERROR_INVALID_PTX) snprintf(log, size, "ptxas fatal: 100%% refused\n");
  return status;
}

CUresult cuModuleUnload(CUmodule module) {
  return UNLESS_CAPTURING(THEN(WORK("%p", module), gpu_unload((gpu_object *)module)));
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  gpu_object *object = gpu_new(((gpu_object *)module)->context, SHARED_DEFAULT);
  object->module = (gpu_object *)module;
  return *function = (CUfunction)object, WORK("%s", name);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return *value = 1024, 0;
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return *value = 0, 0;
  return *value = (int)((gpu_object *)function)->shared_max, 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return WORK("any cluster");
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > SHARED_MAX)
    return GPU_INVALID_VALUE;
  return ((gpu_object *)function)->shared_max = value, WORK("%d", value);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned w,
                        unsigned h, unsigned d, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
  const gpu_object *object = (gpu_object *)function;
  if (gpu_fault) return gpu_fault;
  if (object->context != ID || gpu_is_foreign(stream, ID)) return GPU_WRONG_CONTEXT;
  if (x - 1 >= INT32_MAX || y - 1 >= UINT16_MAX || z - 1 >= UINT16_MAX || !w || !h || d - 1 >= 64)
    return GPU_INVALID_VALUE;
  if (extra || shared > object->shared_max || w * h * d > 1024) return GPU_INVALID_VALUE;
  gpu_note_arguments(arguments);
  return THEN(NOTE("%u,%u,%u %u,%u,%u %u %p", x, y, z, w, h, d, shared, stream),
              gpu_launch(object, stream, arguments));
}

static CUresult note_attribute(const CUlaunchAttribute *attribute, const CUlaunchConfig *config) {
  const CUlaunchAttributeValue *value = &attribute->value;
  switch (attribute->id) {
  case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
    return gpu_note("attribute", "cooperative %d", value->cooperative);
  case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
    return gpu_note("attribute", "overlap %d", value->programmaticStreamSerializationAllowed);
  case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
    return gpu_note("attribute", "policy %d", value->clusterSchedulingPolicyPreference);
  case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
    if (config->gridDimX % value->clusterDim.x) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    return gpu_note("attribute", "cluster %u,%u,%u", value->clusterDim.x, value->clusterDim.y,
                    value->clusterDim.z);
  default:
    return GPU_INVALID_VALUE;
  }
}

/* It records its attributes, and then the rest as a plain launch. */
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
  for (unsigned i = 0; i < config->numAttrs; i++) {
    CUresult status = note_attribute(&config->attrs[i], config);
    if (status) return status;
  }
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, arguments, extra);
}

/* Only Triton's own launcher, which a benchmark runs, needs these five. */
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return GPU_INVALID_VALUE;
  return *(CUdeviceptr *)data = pointer, 0;
}
CUresult cuGetErrorString(CUresult status, const char **text) {
  return cuGetErrorName(status, text);
}
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) {
  return WORK("%p %d", function, config);
}
CUresult cuCtxGetLimit(size_t *value, CUlimit which) {
  return *value = 0, WORK("%d", which);
}
CUresult cuCtxSetLimit(CUlimit which, size_t value) {
  return WORK("%d %zu", which, value);
}

static bool fits_map(CUtensorMapDataType type, cuuint32_t rank, const cuuint64_t *shape,
                     const cuuint64_t *strides, const cuuint32_t *box, CUtensorMapSwizzle swizzle) {
  static const unsigned SIZES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4}; /* by type */
  if (rank - 1 >= 5 || type >= sizeof SIZES / sizeof *SIZES) return false;
  for (unsigned i = 0; i < rank; i++) {
    if (shape[i] - 1 > UINT32_MAX || box[i] - 1 >= 256) return false;
    if (i && (strides[i - 1] % 16 || strides[i - 1] >> 40)) return false;
  }
  unsigned row = box[0] * SIZES[type];
  return row % 16 == 0 && (!swizzle || row <= 16U << swizzle);
}

/* The map has the address in its first word, and every other bit set. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *data, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((uintptr_t)map % _Alignof(CUtensorMap) || (uintptr_t)data % 16) return GPU_INVALID_VALUE;
  if (!fits_map(type, rank, shape, strides, box, swizzle)) return GPU_INVALID_VALUE;
  memset(map, 0xff, sizeof *map);
  map->opaque[0] = (uintptr_t)data;
  for (unsigned i = 0; i < rank; i++)
    gpu_note("dimension", "%lu %lu %u %u", shape[i], i ? strides[i - 1] : 0, box[i], steps[i]);
  return WORK("%d %d %d %d %d", type, interleave, swizzle, promotion, fill);
}
#endif

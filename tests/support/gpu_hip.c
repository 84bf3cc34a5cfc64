/* The stand-in's libamdhip64. Device 0 is a gfx90a, and device 1 a gfx908. */
#include "gpu_driver.h"

#if __has_include(<hip/hip_runtime_api.h>) /* The linter may have no ROCm. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <string.h>

enum { SHARED_MAX = 64 << 10, BUNDLE_HEADER_SIZE = 256 };

static const char *const ARCHS[] = {"gfx90a", "gfx908"};
static const unsigned MACHINES[] = {0x3f, 0x30}; /* their numbers in ELF's flags */
static _Thread_local int current; /* Each thread starts on device 0 (hipSetDevice). */
static bool has_started;
static _Thread_local hipError_t last_error;

hipError_t hipGetLastError(void) {
  hipError_t status = last_error;
  return last_error = hipSuccess, status;
}

/* Any call starts HIP, and the HSA runtime under it (hipInit). Until then, this fails with
 * HSA_STATUS_ERROR_NOT_INITIALIZED (hsa.h). */
int hsa_system_get_info(int attribute, void *value) {
  (void)attribute, (void)value;
  return has_started ? 0 : 0x100B;
}

hipError_t hipInit(unsigned flags) {
  has_started = true;
  return gpu_settings.devices ? NOTE("%u", flags) : hipErrorInvalidDevice;
}
hipError_t hipGetDeviceCount(int *count) {
  return *count = gpu_settings.devices, 0;
}
hipError_t hipDeviceGet(hipDevice_t *device, int index) {
  return *device = index, 0;
}
hipError_t hipDeviceGetName(char *name, int size, hipDevice_t device) {
  return snprintf(name, size, "Stand-in %d", device), 0;
}
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) {
  return *bytes = (8ULL + device) << 30, 0;
}
hipError_t hipGetDevice(int *device) {
  has_started = true;
  return *device = current, 0;
}
hipError_t hipSetDevice(int device) {
  has_started = true;
  return current = device, 0;
}

const char *hipGetErrorName(hipError_t status) {
  static char text[32];
  snprintf(text, sizeof text, "STATUS_%d", status);
  return text;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  memset(properties, 0, sizeof *properties);
  snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s:sramecc+:xnack-",
           ARCHS[device]);
  return 0;
}

hipError_t hipDeviceSynchronize(void) {
  return UNLESS_CAPTURING(THEN(NOTE("%d", current), gpu_sync(current)));
}
hipError_t hipMalloc(void **memory, size_t bytes) {
  return *memory = gpu_new(current, 0), UNLESS_CAPTURING(NOTE("%zu", bytes));
}
hipError_t hipFree(void *memory) {
  return UNLESS_CAPTURING(NOTE("%p", memory));
}
#if HIP_VERSION_MAJOR < 7
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void *from, size_t bytes, hipStream_t stream) {
#else
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void *from, size_t bytes,
                              hipStream_t stream) {
#endif
  return THEN(NOTE("%p %p %zu %p", to, from, bytes, stream), gpu_copy(current, stream, to, NULL));
}
hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  return THEN(NOTE("%p %p %zu %p", to, from, bytes, stream), gpu_copy(current, stream, NULL, from));
}
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes,
                              hipStream_t stream) {
  return THEN(NOTE("%p %p %zu %p", to, from, bytes, stream), gpu_copy(current, stream, to, from));
}
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t bytes,
                            hipStream_t stream) {
  return NOTE("%p %d %zu %p", to, value, bytes, stream);
}
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  *status = hipStreamCaptureStatusNone;
  return MODEL(gpu_is_capturing(current, stream, (int *)status));
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return gpu_begin_capture(current, stream, mode);
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
  return *graph = NULL, NOTE("%p", stream), gpu_end_capture();
}
hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  gpu_object *object = gpu_new(current, 0);
  object->is_blocking = !(flags & hipStreamNonBlocking);
  return *stream = (hipStream_t)object, NOTE("%u", flags);
}
hipError_t hipStreamDestroy(hipStream_t stream) {
  return NOTE("%p", stream);
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
  return UNLESS_CAPTURING(THEN(NOTE("%p", stream), gpu_sync_stream(current, stream)));
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  return THEN(NOTE("%p %p %u", stream, event, flags), gpu_await(current, stream, event));
}
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  return *event = gpu_new(current, 0), NOTE("%u", flags);
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  if (gpu_is_foreign(stream, current)) return last_error = hipErrorInvalidHandle;
  return THEN(NOTE("%p %p", event, stream), gpu_record(current, stream, event));
}
hipError_t hipEventDestroy(hipEvent_t event) {
  return NOTE("%p", event);
}
hipError_t hipEventSynchronize(hipEvent_t event) {
  return UNLESS_CAPTURING(THEN(NOTE("%p", event), gpu_sync_event(event)));
}
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t from, hipEvent_t to) {
  return *milliseconds = 250, NOTE("%p %p", from, to);
}

/* An image is one code object, or a bundle that begins by naming its architectures. */
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  unsigned flags = gpu_elf_flags(image);
  const char *arch = ARCHS[current];
  if (flags ? (flags & 0xff) != MACHINES[current]
            : !memmem(image, BUNDLE_HEADER_SIZE, arch, strlen(arch)))
    return last_error = hipErrorNoBinaryForGpu;
  return *module = gpu_new(current, 0), NOTE("%d", current);
}

hipError_t hipModuleUnload(hipModule_t module) {
  return UNLESS_CAPTURING(THEN(NOTE("%p", module), gpu_unload((gpu_object *)module)));
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  gpu_object *object = gpu_new(((gpu_object *)module)->context, SHARED_MAX);
  object->module = (gpu_object *)module;
  return *function = (hipFunction_t)object, NOTE("%s", name);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned w, unsigned h, unsigned d, unsigned shared,
                                 hipStream_t stream, void **arguments, void **extra) {
  const gpu_object *object = (gpu_object *)function;
  if ((int)object->context != current || gpu_is_foreign(stream, current))
    return last_error = hipErrorInvalidHandle;
  if (extra || shared > object->shared_max || w * h * d - 1 >= 1024)
    return last_error = hipErrorInvalidValue;
  gpu_note_arguments(arguments);
  return THEN(NOTE("%u,%u,%u %u,%u,%u %u %p", x, y, z, w, h, d, shared, stream),
              gpu_launch(object, stream, arguments));
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned x, unsigned y,
                                            unsigned z, unsigned w, unsigned h, unsigned d,
                                            unsigned shared, hipStream_t stream, void **arguments) {
  gpu_note("attribute", "cooperative 1");
  return hipModuleLaunchKernel(function, x, y, z, w, h, d, shared, stream, arguments, NULL);
}
#endif

/* What Halide's runtime asks of libcuda beyond gpu_cuda.c, with which this is linked. */
#include "gpu_driver.h"

enum { NOT_SUPPORTED = 801 };

int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) {
  return NOTE("%p %p %zu", to, from, bytes);
}
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) {
  return NOTE("%p %p %zu", to, from, bytes);
}

/* Halide wants these to exist. With the caller's context, it has no use for them. */
#define UNUSED(name)                                                                               \
  int name(void) {                                                                                 \
    return NOTE("%s", "unexpected"), NOT_SUPPORTED;                                                \
  }
UNUSED(cuCtxCreate_v2)
UNUSED(cuCtxGetApiVersion)
UNUSED(cuMemcpyDtoD_v2)
UNUSED(cuMemcpy3D_v2)
UNUSED(cuProfilerStop)

/* The matrix multiply that both tuners are given. They define N, BM, BN and BK. */
#include <string.h>
#include <time.h>

#ifndef N
enum { N = 64, BM = 4, BN = 16, BK = 32 };
#endif

static void add_tile(const float *a, const float *panel, float *c) {
  float sums[BM][BN] = {{0}};
  for (long k = 0; k < BK; k++)
    for (long i = 0; i < BM; i++)
      for (long j = 0; j < BN; j++) sums[i][j] += a[i * N + k] * panel[k * BN + j];
  for (long i = 0; i < BM; i++)
    for (long j = 0; j < BN; j++) c[i * N + j] += sums[i][j];
}

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* Kernel Tuner has a function time itself. */
#ifdef __cplusplus
extern "C"
#endif
    float
    tiled(float *c, float *a, float *b) {
  double start = milliseconds();
  float panel[BK * BN];
  memset(c, 0, sizeof *c * N * N);
  for (long left = 0; left < N; left += BN)
    for (long first = 0; first < N; first += BK) {
      for (long k = 0; k < BK; k++)
        memcpy(panel + k * BN, b + (first + k) * N + left, sizeof *b * BN);
      for (long top = 0; top < N; top += BM)
        add_tile(a + top * N + first, panel, c + top * N + left);
    }
  return (float)(milliseconds() - start);
}

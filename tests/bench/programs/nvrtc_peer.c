/* nvrtc_peer WARM-UPS COUNT THREADS BEFORE AFTER NAME OPTION...: the same as nvrtc.lua, with NVRTC
 * in this process, as CuPy has it. Each source is a number between the texts BEFORE and AFTER. NAME
 * is a kernel to instantiate, or "". It prints the median and the mean of the seconds for each. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* These are declared here so that the file can be linted without the toolkit. */
const char *nvrtcGetErrorString(int result);
int nvrtcCreateProgram(void **program, const char *source, const char *name, int header_count,
                       const char **headers, const char **names);
int nvrtcAddNameExpression(void *program, const char *expression);
int nvrtcCompileProgram(void *program, int option_count, const char **options);
int nvrtcGetLoweredName(void *program, const char *expression, const char **symbol);
int nvrtcGetCUBINSize(void *program, size_t *size);
int nvrtcGetCUBIN(void *program, char *cubin);
int nvrtcDestroyProgram(void **program);

enum { WARM_UPS = 1, COUNT, THREADS, BEFORE, AFTER, NAME, FIRST_OPTION };
enum { COUNT_MAX = 1000, THREADS_MAX = 64 };

static const char **words;
static int option_count, warm_ups, count;
static atomic_int taken;
static double seconds[COUNT_MAX];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void check(int result) {
  if (result == 0) return;
  fprintf(stderr, "%s\n", nvrtcGetErrorString(result));
  exit(EXIT_FAILURE);
}

static void compile(int number) {
  void *program;
  const char *name = words[NAME];
  const char *symbol;
  char *source;
  size_t size;
  if (asprintf(&source, "%s%d%s", words[BEFORE], number, words[AFTER]) < 0) exit(EXIT_FAILURE);
  check(nvrtcCreateProgram(&program, source, "kernel.cu", 0, NULL, NULL));
  if (name[0]) check(nvrtcAddNameExpression(program, name));
  check(nvrtcCompileProgram(program, option_count, words + FIRST_OPTION));
  if (name[0]) check(nvrtcGetLoweredName(program, name, &symbol));
  check(nvrtcGetCUBINSize(program, &size));
  char *cubin = malloc(size);
  check(nvrtcGetCUBIN(program, cubin));
  check(nvrtcDestroyProgram(&program));
  free(cubin);
  free(source);
}

static void *compile_some(void *unused) {
  for (int i = taken++; i < count; i = taken++) {
    double start = now();
    compile(warm_ups + i + 1);
    seconds[i] = now() - start;
  }
  return unused;
}

static int compare(const void *a, const void *b) {
  double difference = *(const double *)a - *(const double *)b;
  return (difference > 0) - (difference < 0);
}

static int number_at(int position) {
  return (int)strtol(words[position], NULL, 10);
}

int main(int argc, const char **argv) {
  pthread_t others[THREADS_MAX];
  if (argc < FIRST_OPTION) return EXIT_FAILURE;
  words = argv;
  option_count = argc - FIRST_OPTION;
  warm_ups = number_at(WARM_UPS);
  count = number_at(COUNT);
  int threads = number_at(THREADS);
  if (count < 1 || count > COUNT_MAX || threads > THREADS_MAX) return EXIT_FAILURE;
  for (int i = 1; i <= warm_ups; i++) compile(i);

  double start = now();
  for (int i = 1; i < threads; i++) pthread_create(&others[i], NULL, compile_some, NULL);
  compile_some(NULL);
  for (int i = 1; i < threads; i++) pthread_join(others[i], NULL);
  double mean = (now() - start) / count;
  qsort(seconds, (size_t)count, sizeof *seconds, compare);
  printf("{\"alone\": %f, \"batch\": %f}\n", seconds[(count - 1) / 2], mean);
  return EXIT_SUCCESS;
}

/* The floor for cached kernels: dlopen, dlsym and one call each. Prints the seconds taken. */
#include <dlfcn.h>
#include <stdio.h>
#include <time.h>

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
  double start = now();
  for (int i = 1; i < argc; i++) {
    void *library = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL);
    int (*add)(int, int) = library ? (int (*)(int, int))dlsym(library, "add") : NULL;
    if (!add || add(1, 2) != 3 + i) return 1;
  }
  printf("%.9f\n", now() - start);
  return 0;
}

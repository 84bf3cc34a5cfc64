/* Opens a package that has one large constant, reads all of it, and says what that cost. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "../../../plugins/package/package.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static long kilobytes(const char *field) {
  char line[256];
  long count = -1;
  FILE *status = fopen("/proc/self/status", "re");
  while (status && fgets(line, sizeof line, status))
    if (strncmp(line, field, strlen(field)) == 0) count = strtol(line + strlen(field), NULL, 10);
  if (status) fclose(status);
  return count;
}

int main(void) {
  double start = now();
  const char *failure = PACKAGE_open(NULL);
  if (failure) return fputs(failure, stderr), 1;
  double seconds = now() - start;
  long resident = kilobytes("VmRSS:");
  const kiln_package_constant *weights = PACKAGE_constant("weights");
  const unsigned char *bytes = weights->data;
  uint64_t sum = 0;
  for (size_t i = 0; i < weights->size; i++) sum += bytes[i];
  printf("{\"seconds\": %g, \"resident\": %ld, \"own\": %ld, \"sum\": %llu}\n", seconds, resident,
         kilobytes("RssAnon:"), (unsigned long long)sum);
  return 0;
}

/* The floor of a Triton kernel's launch: the driver, called from C. It gives the first failure. */
#include <stddef.h>

typedef int launcher(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                     void *, void **, void **);

int launch_many(launcher *launch, void *function, void *buffer, int count) {
  int status = 0;
  for (int i = 0; i < count && !status; i++) {
    int n = 16 * i;
    void *no_scratch = NULL, *arguments[] = {&buffer, &n, &no_scratch, &no_scratch};
    status = launch(function, 1, 1, 1, 32, 1, 1, 0, NULL, arguments, NULL);
  }
  return status;
}

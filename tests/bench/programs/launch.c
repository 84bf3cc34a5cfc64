/* The floors of a launch and of a load: the driver, called from C. They are given its functions, so
 * that this needs no toolkit. Each returns the first failure. */
#include <stddef.h>

typedef int launcher(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                     void *, void **, void **);

int launch_many(launcher *launch, void *function, void *buffer, int count) {
  int status = 0;
  for (int i = 0; i < count && !status; i++) {
    void *arguments[] = {&buffer, &i};
    status = launch(function, 1, 1, 1, 32, 1, 1, 0, NULL, arguments, NULL);
  }
  return status;
}

int load_once(int (*load)(void **, const void *), int (*find)(void **, void *, const char *),
              const void *image) {
  void *module, *function;
  int status = load(&module, image);
  return status ? status : find(&function, module, "fill");
}

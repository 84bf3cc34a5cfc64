#include "host.h"

#include <unistd.h>

enum { SCENARIOS_MAX = 128 };

_Thread_local kiln_error *error;

static struct {
  const char *name;
  void (*run)(void);
} scenarios[SCENARIOS_MAX];
static int count;

/* From gcc 13 on, libgcc keeps LuaJIT's unwind tables under locks that ThreadSanitizer cannot see.
 * An older libgcc has a mutex, of which this suppression would hide only the locking. */
#if __GNUC__ >= 13
const char *__tsan_default_suppressions(void) {
  return "called_from_lib:libgcc_s.so";
}
#endif

void offer(const char *name, void (*scenario)(void)) {
  scenarios[count].name = name;
  scenarios[count++].run = scenario;
}

void give_up(const char *file, int line, const char *what) {
  fprintf(stderr, "%s:%d: %s\n%s\n", file, line, what, error ? error->message : "");
  _exit(EXIT_FAILURE);
}

kiln_engine *open_engine(void) {
  kiln_engine *engine = kiln_open(NULL, &error);
  CHECK(engine);
  return engine;
}

kiln_request *constant(int number) {
  char source[64];
  snprintf(source, sizeof source, "int value(void) { return %d; }", number);
  kiln_request *request = kiln_request_new("c");
  kiln_request_set(request, "source", source);
  return request;
}

kiln_job *submit_shell(kiln_engine *engine, const char *command) {
  char folder[4096];
  CHECK(getcwd(folder, sizeof folder));
  kiln_value words[] = {TEXT("sh"), TEXT("-c"), TEXT(command), TEXT(folder)};
  kiln_value step = {.type = KILN_LIST, .size = 4, .items = words};
  kiln_request *request = kiln_request_new("command");
  kiln_request_put(request, "steps", &(kiln_value){.type = KILN_LIST, .size = 1, .items = &step});
  kiln_request_add(request, "outputs", "out");
  return kiln_submit(engine, request);
}

int value_of(kiln_job *job) {
  int (*value)(void) = (int (*)(void))kiln_symbol(job, "value", &error);
  CHECK(value);
  int number = value();
  kiln_release(job);
  return number;
}

bool failed_with(const char *kind, const char *words) {
  if (!error || strcmp(error->kind, kind) != 0 || !strstr(error->message, words)) return false;
  kiln_error_free(error);
  error = NULL;
  return true;
}

bool fails_with(kiln_job *job, const char *kind, const char *words) {
  bool ok = kiln_wait(job, KILN_FOREVER, &error) == KILN_FAILED && failed_with(kind, words);
  kiln_release(job);
  return ok;
}

bool is_text(const kiln_value *value, const char *text) {
  return value && value->type == KILN_TEXT && strcmp(value->text, text) == 0;
}

int count_lines(const char *path, const char *words) {
  char line[8192];
  int found = 0;
  FILE *file = fopen(path, "re");
  CHECK(file);
  while (fgets(line, sizeof line, file)) found += strstr(line, words) != NULL;
  fclose(file);
  return found;
}

void await_file(const char *path) {
  for (int tries = 0; access(path, F_OK) != 0; tries++) {
    CHECK(tries < 60000);
    usleep(1000);
  }
}

void touch(const char *path) {
  FILE *file = fopen(path, "we");
  CHECK(file && fclose(file) == 0);
}

/* With no argument, lists the scenarios. */
int main(int argc, char **argv) {
  for (int i = 0; i < count; i++) {
    if (argc < 2) puts(scenarios[i].name);
    if (argc < 2 || strcmp(argv[1], scenarios[i].name) != 0) continue;
    scenarios[i].run();
    return EXIT_SUCCESS;
  }
  return argc < 2 ? EXIT_SUCCESS : EXIT_FAILURE;
}

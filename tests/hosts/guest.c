/* These hosts fork, handle signals and change their process's state. kiln must not disturb them. */
#include "host.h"

#include <fcntl.h>
#include <fenv.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

static void build_some(void) {
  kiln_engine *engine = open_engine();
  kiln_job *jobs[4];
  for (int i = 0; i < 4; i++) jobs[i] = kiln_submit(engine, constant(i));
  for (int i = 0; i < 4; i++) CHECK(value_of(jobs[i]) == i);
  CHECK(fails_with(submit_shell(engine, "exit 3"), "compile", ""));
  kiln_close(engine);
}

SCENARIO(ignores_sigchld) {
  signal(SIGCHLD, SIG_IGN);
  build_some();
  CHECK(signal(SIGCHLD, SIG_DFL) == SIG_IGN);
}

static atomic_bool is_over;

static void *reap(void *unused) {
  while (!is_over)
    if (waitpid(-1, NULL, 0) < 0) usleep(100);
  return unused;
}

SCENARIO(reaps_every_child) {
  pthread_t reaper;
  pthread_create(&reaper, NULL, reap, NULL);
  build_some();
  is_over = true;
  pthread_join(reaper, NULL);
}

static void await_success(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

SCENARIO(forks_in_the_middle_of_a_compile) {
  kiln_engine *engine = open_engine();
  int fd = kiln_fd(engine);
  kiln_job *loaded = kiln_load(engine, constant(1));
  kiln_job *job = submit_shell(
      engine, "touch \"$0/started\"; until [ -e \"$0/go\" ]; do sleep 0.01; done; echo ok >out");
  await_file("started");
  pid_t idle = fork();
  if (!idle) kiln_close(engine), _exit(EXIT_SUCCESS);
  await_success(idle);
  pid_t busy = fork();
  if (!busy) touch("go");
  const char *bytes = kiln_bytes(job, NULL, NULL, &error);
  CHECK(bytes && strcmp(bytes, "ok\n") == 0 && kiln_fd(engine) == fd);
  CHECK(value_of(loaded) == 1 && value_of(kiln_submit(engine, constant(2 + !busy))) == 2 + !busy);
  kiln_close(engine);
  if (!busy) _exit(EXIT_SUCCESS);
  await_success(busy);
}

static void *keep_busy(void *engine) {
  while (!is_over) CHECK(kiln_result(kiln_run(engine, "for i = 1, 1e5 do end", NULL, 0), &error));
  return NULL;
}

SCENARIO(forks_while_another_thread_is_in_the_engine) {
  kiln_engine *engine = open_engine();
  pthread_t thread;
  pthread_create(&thread, NULL, keep_busy, engine);
  for (int i = 0; i < 20; i++) {
    pid_t child = fork();
    if (!child) _exit(kiln_result(kiln_run(engine, "return 0", NULL, 0), NULL) ? 0 : 1);
    await_success(child);
  }
  is_over = true;
  pthread_join(thread, NULL);
  kiln_close(engine);
}

static void *call_spread(void *kernel) {
  CHECK(kiln_result(kiln_call(kernel, "spread", NULL, 0), &error));
  return NULL;
}

/* Before a fork, LLVM's OpenMP takes a lock that each parallel region needs. */
SCENARIO(forks_while_a_call_uses_the_openmp_of_llvm) {
  static const char SOURCE[] =
      "#include <fcntl.h>\n#include <unistd.h>\n"
      "#define SPREAD _Pragma(\"omp parallel num_threads(2)\") getpid()\n"
      "void spread(void) {"
      "  SPREAD; close(creat(\"inside\", 0600)); usleep(200000); SPREAD; }";
  kiln_engine *engine = open_engine();
  kiln_request *request = kiln_request_new("c");
  kiln_request_set(request, "source", SOURCE);
  kiln_request_set(request, "compiler", "clang");
  kiln_request_set(request, "openmp", "true");
  kiln_request_add(request, "functions", "spread=void (void)");
  pthread_t thread;
  pthread_create(&thread, NULL, call_spread, kiln_load(engine, request));
  await_file("inside");
  pid_t child = fork();
  if (!child) _exit(kiln_result(kiln_run(engine, "return 0", NULL, 0), NULL) ? 0 : 1);
  await_success(child);
  pthread_join(thread, NULL);
  kiln_close(engine);
}

SCENARIO(has_closed_its_standard_descriptors) {
  for (int fd = 0; fd < 3; fd++) close(fd);
  kiln_engine *engine = open_engine();
  CHECK(kiln_fd(engine) > 2 && value_of(kiln_submit(engine, constant(1))) == 1);
  for (int fd = 0; fd < 3; fd++) CHECK(fcntl(fd, F_GETFD) < 0);
  kiln_close(engine);
}

/* Counts the open descriptors: 1 for each that a child program would inherit, and 1000 for others.
 */
static int weigh_descriptors(void) {
  int weight = 0;
  for (int fd = 0; fd < 1024; fd++) {
    int flags = fcntl(fd, F_GETFD);
    weight += flags < 0 ? 0 : flags & FD_CLOEXEC ? 1000 : 1;
  }
  return weight;
}

static void describe_signals(char text[NSIG * 32]) {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  for (int number = 1; number < SIGSYS; number++) {
    struct sigaction action;
    sigaction(number, NULL, &action);
    text += sprintf(text, "%p %d,", (void *)action.sa_handler, sigismember(&blocked, number));
  }
}

SCENARIO(keeps_its_signals_locale_floating_point_mode_folder_and_descriptors) {
  char signals[2][NSIG * 32], folders[2][4096];
  CHECK(setlocale(LC_ALL, "C.UTF-8") && getcwd(folders[0], sizeof folders[0]));
  describe_signals(signals[0]);
  int descriptors = weigh_descriptors();
  fesetround(FE_UPWARD);
  feclearexcept(FE_ALL_EXCEPT);
  feenableexcept(FE_INVALID | FE_DIVBYZERO);
  kiln_engine *engine = open_engine();
  kiln_request *request = constant(1);
  kiln_request_add(request, "flags", "-ffast-math");
  CHECK(value_of(kiln_submit(engine, request)) == 1);
  kiln_job *job =
      kiln_run(engine, "return function(n) return 0 / n ~= 1 and bit.tobit(2.25) end", NULL, 0);
  CHECK(kiln_result(kiln_call(job, NULL, &INTEGER(0), 1), &error)->integer == 2);
  CHECK(weigh_descriptors() % 1000 == descriptors % 1000);
  describe_signals(signals[1]);
  kiln_close(engine);
  volatile float tiny = 1e-38F;
  CHECK(fegetround() == FE_UPWARD && !fetestexcept(FE_INVALID) && tiny / 8 > 0);
  CHECK(strcmp(signals[0], signals[1]) == 0 && strcmp(setlocale(LC_ALL, NULL), "C.UTF-8") == 0);
  CHECK(strcmp(folders[0], getcwd(folders[1], sizeof folders[1])) == 0);
  CHECK(weigh_descriptors() == descriptors && waitpid(-1, NULL, WNOHANG) < 0);
}

SCENARIO(waits_for_its_own_signals) {
  kiln_engine *engine = open_engine();
  CHECK(value_of(kiln_submit(engine, constant(1))) == 1);
  sigset_t wanted;
  int got;
  sigemptyset(&wanted);
  sigaddset(&wanted, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &wanted, NULL);
  kill(getpid(), SIGUSR1);
  CHECK(sigwait(&wanted, &got) == 0 && got == SIGUSR1);
  kiln_close(engine);
}

static void *wait_for(void *job) {
  kiln_wait(job, KILN_FOREVER, NULL);
  return NULL;
}

SCENARIO(cancels_a_thread_that_waits) {
  kiln_engine *engine = open_engine();
  pthread_t thread;
  void *result;
  pthread_create(&thread, NULL, wait_for, submit_shell(engine, "sleep 1000"));
  pthread_cancel(thread);
  CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
  CHECK(value_of(kiln_submit(engine, constant(1))) == 1);
  kiln_close(engine);
}

static void *build_on_thread(void *unused) {
  build_some();
  return unused;
}

SCENARIO(has_small_stacks) {
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  CHECK(pthread_create(&thread, &attributes, build_on_thread, NULL) == 0);
  pthread_join(thread, NULL);
  pthread_attr_destroy(&attributes);
}

SCENARIO(exits_with_its_engine_open) {
  submit_shell(open_engine(),
               "echo $$ >\"$0/pid.new\"; mv \"$0/pid.new\" \"$0/pid\"; exec sleep 1000");
  await_file("pid");
}

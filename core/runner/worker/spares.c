/* Keeps finished forks as spares, and hands them to later calls. A spare is a running call with no
 * caller, so that it is traced and reaped like any fork. */
#include "runner/worker/spares.h"

#include "base/procfs.h"
#include "deps/manifest.h"

#include <fcntl.h>
#include <unistd.h>

static kiln__call *call_of(long pid) {
  KILN__FOR_EACH_CALL() {
    if (call->pid == pid) return call;
  }
  return kiln__first_call_at(KILN__FORKING); /* The fork may have overtaken the worker's answer. */
}

/* The pipe is opened for reading too, so that writing to a dead fork raises no SIGPIPE. */
bool kiln__note_done(kiln__line line) {
  kiln__path name, path;
  kiln__call *call = line.number > 1 ? call_of(line.number) : NULL;
  if (!call || call->server || call->child || call->is_spare) return false;
  kiln__format(name, "fd/%ld", line.fd);
  if (call->requests < 0)
    call->requests =
        open(kiln__procfs_path(path, (pid_t)line.number, name), O_RDWR | O_NONBLOCK | O_CLOEXEC);
  call->is_done = true;
  return true;
}

/* The worker's last manifest will do, as a change to any of its dependencies ends all its forks. */
static bool adds_no_dependency(kiln__call *call) {
  kiln__worker *root = &kiln__supervisor.worker;
  kiln__buffer manifest = {0};
  if (!root->manifest.size && !kiln__worker_update_manifest(root)) return false;
  bool is_covered = kiln__recorder_finish(&call->recorder, &manifest) &&
                    kiln__manifest_covers(kiln__view(&root->manifest), kiln__view(&manifest));
  kiln__buffer_free(&manifest);
  return is_covered;
}

static bool can_stay(kiln__call *call) {
  const kiln__worker *root = &kiln__supervisor.worker;
  const kiln__outcome *outcome = &call->outcome;
  if (!root->traced || call->cancelled || call->requests < 0) return false;
  if (outcome->shortage || outcome->crash || outcome->resists_tracing) return false;
  return kiln__subtree_size(&root->tree, call->pid) == 1 && adds_no_dependency(call);
}

static void move_fork(kiln__call *from, kiln__call *to) {
  to->stage = KILN__RUNNING;
  to->pid = from->pid;
  to->pidfd = from->pidfd;
  to->requests = from->requests;
  from->pid = 0;
  from->pidfd = -1;
  from->requests = -1;
}

void kiln__answer_done(kiln__call *call) {
  call->is_done = false;
  if (!can_stay(call)) {
    if (call->requests < 0 || !kiln__worker_send(call->requests, "exit", (kiln__reader){0}))
      kiln__kill_step(call);
    return;
  }
  kiln__call *spare = kiln__new_call();
  spare->is_spare = true;
  spare->recorder.before.store = &kiln__supervisor.store;
  spare->recorder.search_path = kiln__supervisor.worker.recorder.search_path;
  move_fork(call, spare);
  kiln__complete_call(call);
}

/* The latest spare is likeliest to be in the processor's caches. */
static kiln__call *latest_spare(void) {
  kiln__call *latest = NULL;
  KILN__FOR_EACH_CALL() {
    if (call->is_spare && call->stage == KILN__RUNNING) latest = call;
  }
  return latest;
}

bool kiln__run_in_spare(kiln__call *call) {
  kiln__call *spare = call->server ? NULL : latest_spare();
  if (!spare) return false;
  move_fork(spare, call);
  kiln__free_call(spare);
  if (!kiln__worker_send(call->requests, "run", call->request.arguments)) kiln__kill_step(call);
  return true;
}

/* Keeps the calls in a list, in order of arrival. */
#include "runner/worker/calls.h"

#include "runner/uv_helpers.h"
#include "tracer/descendants.h"
#include "tracer/faults.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

kiln__supervisor_state kiln__supervisor;

kiln__call *kiln__first_call_at(kiln__call_stage stage) {
  KILN__FOR_EACH_CALL() {
    if (call->stage == stage) return call;
  }
  return NULL;
}

kiln__call *kiln__asked_call(void) {
  kiln__call *forking = kiln__first_call_at(KILN__FORKING);
  return forking ? forking : kiln__first_call_at(KILN__REAPING);
}

kiln__worker *kiln__worker_of(kiln__call *server) {
  return server ? &server->child->worker : &kiln__supervisor.worker;
}

kiln__call *kiln__new_call(void) {
  kiln__call *call = kiln__allocate(sizeof *call);
  TAILQ_INSERT_TAIL(&kiln__supervisor.calls, call, link);
  kiln__supervisor.call_count++;
  kiln__supervisor.calls_made++;
  call->number = kiln__supervisor.calls_made;
  call->fds = (kiln__call_fds){.memfd = -1, .socket = -1};
  call->pidfd = -1;
  call->requests = -1;
  return call;
}

bool kiln__queue_next_call(void) {
  kiln__job job;
  kiln__call *call = kiln__new_call();
  if (!kiln__accept_call(STDIN_FILENO, &call->fds, &call->message)) return false;
  if (!kiln__call_request_read(kiln__view(&call->message), &call->request)) return false;
  if (!kiln__job_read(call->request.job, &job)) return false;
  call->recorder.before.store = &kiln__supervisor.store;
  call->recorder.search_path = job.search_path;
  call->recorder.noise = job.noise;
  if (call->request.traced) call->preloads = call->request.preloads;
  return true;
}

void kiln__free_call(kiln__call *call) {
  TAILQ_REMOVE(&kiln__supervisor.calls, call, link);
  kiln__supervisor.call_count--;
  if (call->pidfd >= 0) close(call->pidfd);
  if (call->requests >= 0) close(call->requests);
  if (call->child) {
    kiln__worker_free(&call->child->worker);
    kiln__buffer_free(&call->child->fields);
    free(call->child);
  }
  kiln__recorder_free(&call->recorder);
  kiln__buffer_free(&call->message);
  free(call);
}

/* Replies to a call, and frees it. */
static void end_call(kiln__call *call, const kiln__call_reply *reply) {
  if (!call->is_spare) kiln__reply_to_call(call->fds, reply);
  kiln__free_call(call);
}

void kiln__fail_call(kiln__call *call, kiln__outcome outcome, const char *fault,
                     const kiln__buffer *log) {
  end_call(call, &(kiln__call_reply){.outcome = outcome,
                                     .fault = fault,
                                     .uncacheable_reason = "",
                                     .report_gap = "",
                                     .manifest = kiln__text(""),
                                     .log = kiln__view(log)});
}

void kiln__kill_step(const kiln__call *call) {
  if (call->pid <= 0) return;
  if (kiln__supervisor.worker.traced)
    kiln__kill_subtree(&kiln__supervisor.worker.tree, call->pid);
  else if (call->stage == KILN__RUNNING)
    kiln__kill_tree(call->pid);
  kill(-call->pid, SIGKILL);
  if (call->pidfd >= 0) syscall(SYS_pidfd_send_signal, call->pidfd, SIGKILL, NULL, 0);
}

void kiln__distrust_root(void) {
  KILN__FOR_EACH_CALL() {
    call->trusts_worker = false;
  }
}

/* Any trouble that a worker has met also affects each of its steps. */
static void inherit_outcome(kiln__call *call, kiln__call *server) {
  const kiln__outcome *inherited =
      server ? &server->outcome : &kiln__supervisor.worker.process.outcome;
  call->outcome.resists_tracing |= inherited->resists_tracing;
  if (!call->outcome.shortage) {
    call->outcome.shortage = inherited->shortage;
    call->outcome.is_short_elsewhere = inherited->is_short_elsewhere;
  }
  if (call->outcome.status) kiln__note_failure(&call->recorder, &kiln__worker_of(server)->recorder);
}

/* Gives a call the outcome and the dependencies of a worker and of its ancestors. Returns the
 * reason why the call's result is uncacheable, or "". */
// NOLINTNEXTLINE(misc-no-recursion)
static const char *inherit(kiln__call *call, kiln__call *server, kiln__buffer *manifest) {
  kiln__worker *worker = kiln__worker_of(server);
  const char *uncacheable_reason = server ? inherit(call, server->server, manifest) : "";
  if (kiln__worker_has_changed_folder(worker)) {
    kiln__mark_uncacheable(&worker->recorder, "a job", "changed the folder that all jobs share");
    if (!server) kiln__distrust_root();
  }
  inherit_outcome(call, server);
  if (uncacheable_reason[0]) return uncacheable_reason;
  if (kiln__worker_update_manifest(worker))
    kiln__append(manifest, worker->manifest.at, worker->manifest.size);
  return worker->recorder.uncacheable_reason;
}

void kiln__complete_call(kiln__call *call) {
  kiln__buffer manifest = {0};
  kiln__check_scratch(&(kiln__stop){.recorder = &call->recorder, .outcome = &call->outcome});
  if (call->outcome.status) kiln__note_failure(&call->recorder, &call->recorder);
  const char *uncacheable_reason = inherit(call, call->server, &manifest);
  if (!uncacheable_reason[0] && !kiln__recorder_finish(&call->recorder, &manifest))
    uncacheable_reason = call->recorder.uncacheable_reason;
  end_call(call, &(kiln__call_reply){.outcome = call->outcome,
                                     .fault = "",
                                     .uncacheable_reason = uncacheable_reason,
                                     .has_report = kiln__supervisor.worker.has_report,
                                     .report_gap = kiln__supervisor.worker.report_gap,
                                     .manifest = kiln__view(&manifest),
                                     .log = kiln__text("")});
  kiln__buffer_free(&manifest);
}

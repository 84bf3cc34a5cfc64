#include "runner/worker/call.h"

#include "tracer/descendants.h"
#include "tracer/faults.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

bool kiln__visit_accept(kiln__visit *guest, int line, kiln__store *store) {
  kiln__job job;
  guest->pidfd = -1;
  if (!kiln__accept_call(line, &guest->call, &guest->question)) return false;
  kiln__reader in = kiln__read(kiln__view(&guest->question));
  kiln__bytes message = kiln__take_bytes(&in);
  kiln__take_list(&in);
  guest->traced = kiln__take_count(&in);
  guest->fields = kiln__take_list(&in);
  if (in.bad || !kiln__job_read(message, &job)) return false;
  guest->recorder.before.store = store;
  guest->recorder.search_path = job.search_path;
  return true;
}

/* Unwatched, no births are seen, and its group and /proc are all that there is to go by. */
void kiln__visit_kill(const kiln__visit *job, kiln__worker *worker) {
  if (job->pid <= 0) return;
  if (worker->traced)
    kiln__fell(&worker->lineage, job->pid);
  else if (job->stage == KILN__RUNNING)
    kiln__kill_tree(job->pid);
  kill(-job->pid, SIGKILL);
  if (job->pidfd >= 0) syscall(SYS_pidfd_send_signal, job->pidfd, SIGKILL, NULL, 0);
}

kiln__reply kiln__visit_result(kiln__visit *done, kiln__worker *worker, kiln__buffer *room) {
  const kiln__outcome *inherited = &worker->process.outcome;
  kiln__check_scratch(&(kiln__stop){.recorder = &done->recorder, .outcome = &done->outcome});
  done->outcome.resists_tracing |= inherited->resists_tracing;
  if (!done->outcome.shortage) {
    done->outcome.shortage = inherited->shortage;
    done->outcome.is_short_elsewhere = inherited->is_short_elsewhere;
  }
  if (done->outcome.status) {
    kiln__note_failure(&done->recorder, &done->recorder);
    kiln__note_failure(&done->recorder, &worker->recorder);
  }
  const char *uncacheable_reason =
      !kiln__conclude(&worker->recorder, room) ? worker->recorder.uncacheable_reason
      : !kiln__conclude(&done->recorder, room) ? done->recorder.uncacheable_reason
                                               : "";
  return (kiln__reply){done->outcome, "", uncacheable_reason, kiln__view(room), kiln__text("")};
}

void kiln__visit_end(kiln__visit *done, const kiln__reply *reply) {
  kiln__end_call(done->call, reply);
  if (done->pidfd >= 0) close(done->pidfd);
  kiln__recorder_free(&done->recorder);
  kiln__buffer_free(&done->question);
  free(done);
}

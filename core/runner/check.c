/* Runs a plan's check as an untraced attempt, and computes its fingerprint. */
#include "runner/check.h"

#include "deps/manifest.h"
#include "runner/attempt.h"

/* Only files count, under their real paths. The links and folders that lead to a file differ from
 * one PATH to another. */
static kiln__digest fingerprint_of(const kiln__attempt *attempt) {
  kiln__buffer parts = {0};
  kiln__put_bytes(&parts, kiln__view(&attempt->outputs));
  for (kiln__reader in = kiln__read(kiln__view(&attempt->manifest)); kiln__more(&in);) {
    kiln__dependency dependency;
    kiln__bytes path = kiln__take_dependency(&in, &dependency);
    if (dependency.kind != KILN__FILE) continue;
    kiln__put_bytes(&parts, path);
    kiln__put_digest(&parts, dependency.value);
  }
  kiln__digest fingerprint = parts.failed ? kiln__unique() : kiln__hash(kiln__view(&parts));
  kiln__buffer_free(&parts);
  return fingerprint;
}

kiln__check_result kiln__run_check(kiln__store *store, const kiln__job *job,
                                   kiln__watchdog *watchdog) {
  kiln__check_result result = {0};
  kiln__job check_job = *job;
  check_job.outputs = job->check.outputs;
  check_job.keep_scratch = NULL;
  check_job.unkeyed = job->check.unkeyed;
  check_job.side.is_kept = false;
  kiln__build_spec spec = {.files = job->spec.files, .steps = job->check.steps};
  kiln__attempt attempt = {
      .store = store, .job = &check_job, .watchdog = watchdog, .supervisor = -1};
  kiln__attempt_run(&attempt, spec);
  if (attempt.status != KILN__BUILT || attempt.outputs.failed)
    kiln__format(result.uncacheable_reason, "its plan's check failed: %.1000s", attempt.reason);
  else if (!kiln__recorder_finish(&attempt.recorder, &attempt.manifest))
    kiln__format(result.uncacheable_reason, "%.2000s", attempt.recorder.uncacheable_reason);
  else
    result.fingerprint = fingerprint_of(&attempt);
  kiln__attempt_free(&attempt);
  return result;
}

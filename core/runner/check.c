#include "runner/check.h"

#include "deps/manifest.h"
#include "runner/attempt.h"

/* Only the files count, by their real paths. The way to them differs with each PATH. */
static kiln__digest fingerprint_of(const kiln__attempt *attempt) {
  kiln__buffer parts = {0};
  kiln__put_bytes(&parts, kiln__view(&attempt->outputs));
  for (kiln__reader in = kiln__read(kiln__view(&attempt->manifest)); kiln__more(&in);) {
    kiln__dependency dependency;
    kiln__bytes path = kiln__take_bytes(&in);
    kiln__take_fixed(&in, &dependency, sizeof dependency);
    if (dependency.claim != KILN__FILE) continue;
    kiln__put_bytes(&parts, path);
    kiln__put_digest(&parts, dependency.value);
  }
  kiln__digest fingerprint = parts.failed ? kiln__unique() : kiln__hash(kiln__view(&parts));
  kiln__buffer_free(&parts);
  return fingerprint;
}

kiln__finding kiln__run_check(kiln__store *store, const kiln__job *job, kiln__minder *minder) {
  kiln__finding finding = {0};
  kiln__job checking = *job;
  checking.outputs = job->check.outputs;
  checking.unkeyed = job->check.unkeyed;
  kiln__attempt attempt = {.store = store, .job = &checking, .minder = minder, .keeper_line = -1};
  kiln__attempt_run(&attempt,
                    (kiln__recipe){.files = job->recipe.files, .steps = job->check.steps});
  if (attempt.status != KILN__BUILT || attempt.outputs.failed)
    kiln__format(finding.uncacheable_reason, "its plan's check failed: %.1000s", attempt.reason);
  else if (!kiln__conclude(&attempt.recorder, &attempt.manifest))
    kiln__format(finding.uncacheable_reason, "%.2000s", attempt.recorder.uncacheable_reason);
  else
    finding.fingerprint = fingerprint_of(&attempt);
  kiln__attempt_free(&attempt);
  return finding;
}

#include "runner/check.h"

#include "inputs/facts.h"
#include "runner/attempt.h"

static kiln__digest fingerprint_of(const kiln__attempt *attempt) {
  kiln__digest parts[] = {kiln__hash(kiln__view(&attempt->outputs)),
                          kiln__facts_id(kiln__view(&attempt->facts))};
  return kiln__hash((kiln__bytes){(const char *)parts, sizeof parts});
}

kiln__finding kiln__run_check(kiln__store *store, const kiln__job *job, kiln__minder *minder) {
  kiln__finding finding = {0};
  kiln__job checking = *job;
  checking.outputs = job->check.outputs;
  checking.unkeyed = job->check.unkeyed;
  kiln__attempt attempt = {.store = store, .job = &checking, .minder = minder, .keeper_line = -1};
  kiln__attempt_run(&attempt,
                    (kiln__recipe){.files = job->recipe.files, .steps = job->check.steps});
  if (attempt.verdict != KILN__BUILT || attempt.outputs.failed)
    kiln__format(finding.doubt, "its plan's check failed: %.1000s", attempt.reason);
  else if (!kiln__conclude(&attempt.recorder, &attempt.facts))
    kiln__format(finding.doubt, "%.2000s", attempt.recorder.doubt);
  else
    finding.fingerprint = fingerprint_of(&attempt);
  kiln__attempt_free(&attempt);
  return finding;
}

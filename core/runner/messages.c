#include "runner/messages.h"

static kiln__recipe take_recipe(kiln__reader *in) {
  kiln__reader files = kiln__take_list(in), steps = kiln__read(kiln__take_bytes(in));
  return (kiln__recipe){files, steps, kiln__take_list(in)};
}

static bool read_plan(kiln__reader in, kiln__job *job) {
  job->recipe = take_recipe(&in);
  job->outputs = kiln__take_list(&in);
  job->env = kiln__take_list(&in);
  job->inputs = kiln__take_list(&in);
  return !in.bad;
}

static bool read_shortcut(kiln__reader in, kiln__job *job) {
  if (!kiln__more(&in)) return !in.bad;
  kiln__bytes key = kiln__take_bytes(&in);
  job->needs_first = key.size == sizeof job->first_key;
  if (job->needs_first) memcpy(&job->first_key, key.at, key.size);
  job->shortcut = take_recipe(&in);
  job->needs_watching = kiln__take_count(&in);
  return !in.bad;
}

static bool read_check(kiln__reader in, kiln__check *check) {
  if (!kiln__more(&in)) return !in.bad;
  check->steps = kiln__read(kiln__take_bytes(&in));
  check->outputs = kiln__take_list(&in);
  check->unkeyed = kiln__take_list(&in);
  return !in.bad;
}

bool kiln__job_read(kiln__bytes message, kiln__job *job) {
  kiln__reader in = kiln__read(message);
  *job = (kiln__job){.message = message, .key = kiln__take_digest(&in)};
  if (!read_plan(kiln__read(kiln__take_bytes(&in)), job)) return false;
  if (!read_shortcut(kiln__take_list(&in), job)) return false;
  job->search = kiln__take_list(&in);
  job->origins = kiln__take_list(&in);
  job->unkeyed = kiln__take_list(&in);
  job->secrets = kiln__take_list(&in);
  job->search_path = kiln__take_text(&in);
  job->backend = kiln__take_text(&in);
  job->name = kiln__take_text(&in);
  job->timeout = kiln__take_number(&in);
  job->bounds.bytes = kiln__take_count(&in);
  job->bounds.entries = kiln__take_count(&in);
  job->watch = kiln__take_count(&in);
  job->keep = kiln__take_count(&in);
  job->alone = kiln__take_count(&in);
  job->summary = kiln__take_bytes(&in);
  job->elsewhere = kiln__take_count(&in);
  if (!read_check(kiln__take_list(&in), &job->check)) return false;
  job->time_macros.suffixes = kiln__take_list(&in);
  job->time_macros.zone_paths = kiln__take_list(&in);
  job->only_looks = kiln__take_count(&in);
  return !in.bad;
}

bool kiln__is_traced(const kiln__job *job, kiln__tracing tracing) {
  return job->watch && !job->elsewhere && tracing == KILN__TRACEABLE;
}

/* A check speaks only for the plan's own steps. With no check, what was built first is kept
 * unwatched only where the user has turned watching off. */
bool kiln__takes_shortcut(const kiln__job *job, kiln__tracing tracing) {
  if (!kiln__more(&job->shortcut.steps)) return false;
  if (kiln__is_traced(job, tracing)) return true;
  return !job->needs_watching && !kiln__has_check(job) && !(job->needs_first && job->watch);
}

kiln__bytes kiln__job_lookup(const kiln__job *job, kiln__tracing tracing, kiln__snapshot *snapshot,
                             kiln__digest key, kiln__query query, kiln__buffer *room) {
  if (!job->keep) return kiln__text("");
  snapshot->traced = tracing == KILN__TRACED_FROM_OUTSIDE;
  query.search_path = job->search_path;
  query.source = job->watch ? KILN__TRACED : KILN__DECLARED;
  return kiln__lookup(snapshot, query, key, room);
}

void kiln__answer_write(kiln__buffer *out, const kiln__answer *answer) {
  kiln__put_bytes(out, answer->entry);
  kiln__put_number(out, answer->compiled);
  kiln__put_number(out, answer->untraceable);
  kiln__put_number(out, (double)answer->memory);
  kiln__put_number(out, (double)answer->repairs);
  kiln__put_number(out, answer->finished);
}

bool kiln__answer_read(kiln__bytes message, kiln__answer *answer) {
  kiln__reader in = kiln__read(message);
  answer->entry = kiln__take_bytes(&in);
  answer->compiled = kiln__take_count(&in);
  answer->untraceable = kiln__take_count(&in);
  answer->memory = kiln__take_count(&in);
  answer->repairs = kiln__take_count(&in);
  answer->finished = kiln__take_number(&in);
  return !in.bad;
}

void kiln__answer_failure(kiln__buffer *out, const kiln__job *job, kiln__status status,
                          const char *reason) {
  kiln__buffer record = {0};
  kiln__entry_write(&record, &(kiln__entry){.id.key = job->key,
                                            .status = status,
                                            .reason = reason,
                                            .backend = job->backend,
                                            .name = job->name});
  kiln__answer_write(out, &(kiln__answer){.entry = kiln__view(&record)});
  kiln__buffer_free(&record);
}

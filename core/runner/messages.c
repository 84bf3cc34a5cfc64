/* Parses jobs, and writes and parses replies. messages.h has the grammar. */
#include "runner/messages.h"

static bool read_plan(kiln__bytes plan, kiln__job *job) {
  kiln__reader in = kiln__read(plan);
  job->spec.files = kiln__take_list(&in);
  job->spec.steps = kiln__read(kiln__take_bytes(&in));
  job->spec.worker = kiln__take_list(&in);
  job->outputs = kiln__take_list(&in);
  job->env = kiln__take_list(&in);
  job->inputs = kiln__take_list(&in);
  return !in.bad;
}

static bool read_shortcut(kiln__fields *parent, kiln__job *job) {
  if (!kiln__has_field(parent, "shortcut")) return true;
  kiln__fields in = kiln__read_fields(kiln__take_bytes(kiln__field(parent, "shortcut")));
  job->shortcut.files = kiln__take_list(kiln__field(&in, "files"));
  job->shortcut.steps = kiln__read(kiln__take_bytes(kiln__field(&in, "steps")));
  job->shortcut.worker = kiln__take_list(kiln__field(&in, "worker"));
  job->needs_first = kiln__has_field(&in, "first_key");
  if (job->needs_first) job->first_key = kiln__take_digest(kiln__field(&in, "first_key"));
  job->payback.min_waiting = kiln__take_count(kiln__field(&in, "min_waiting"));
  job->payback.cost = kiln__take_number(kiln__field(&in, "cost"));
  job->payback.saving = kiln__take_number(kiln__field(&in, "saving"));
  job->needs_watching = kiln__flag(&in, "needs_watching");
  job->fails_alike = kiln__flag(&in, "fails_alike");
  return !in.cursor.bad;
}

static bool read_membership(kiln__fields *parent, kiln__membership *group) {
  if (!kiln__has_field(parent, "group")) return true;
  kiln__fields in = kiln__read_fields(kiln__take_bytes(kiln__field(parent, "group")));
  group->unit = kiln__take_bytes(kiln__field(&in, "unit"));
  group->name = kiln__take_text(kiln__field(&in, "name"));
  group->text = kiln__take_bytes(kiln__field(&in, "text"));
  group->spec.files = kiln__take_list(kiln__field(&in, "files"));
  group->spec.steps = kiln__read(kiln__take_bytes(kiln__field(&in, "steps")));
  return !in.cursor.bad;
}

static bool read_check(kiln__fields *parent, kiln__check *check) {
  if (!kiln__has_field(parent, "check")) return true;
  kiln__fields in = kiln__read_fields(kiln__take_bytes(kiln__field(parent, "check")));
  check->steps = kiln__read(kiln__take_bytes(kiln__field(&in, "steps")));
  check->outputs = kiln__take_list(kiln__field(&in, "outputs"));
  check->unkeyed = kiln__take_list(kiln__field(&in, "unkeyed"));
  return !in.cursor.bad;
}

bool kiln__job_read(kiln__bytes message, kiln__job *job) {
  kiln__fields in = kiln__read_fields(message);
  *job = (kiln__job){.message = message, .noise = kiln__read(kiln__text(""))};
  job->key = kiln__take_digest(kiln__field(&in, "key"));
  if (!read_plan(kiln__take_bytes(kiln__field(&in, "plan")), job)) return false;
  if (kiln__has_field(&in, "preloads"))
    job->spec.preloads = kiln__take_list(kiln__field(&in, "preloads"));
  if (!read_shortcut(&in, job) || !read_check(&in, &job->check)) return false;
  if (!read_membership(&in, &job->group)) return false;
  if (kiln__has_field(&in, "noise")) {
    job->noise = kiln__take_list(kiln__field(&in, "noise"));
    job->tool_caches = kiln__take_list(kiln__field(&in, "tool_caches"));
  }
  job->side.has_view = kiln__has_field(&in, "side_except");
  job->side.is_kept = job->side.has_view;
  if (job->side.has_view) job->side.except = kiln__take_list(kiln__field(&in, "side_except"));
  job->search = kiln__take_list(kiln__field(&in, "search"));
  job->origins = kiln__take_list(kiln__field(&in, "origins"));
  job->unkeyed = kiln__take_list(kiln__field(&in, "unkeyed"));
  job->secrets = kiln__take_list(kiln__field(&in, "secrets"));
  job->search_path = kiln__take_text(kiln__field(&in, "search_path"));
  job->backend = kiln__take_text(kiln__field(&in, "backend"));
  job->name = kiln__take_text(kiln__field(&in, "name"));
  job->timeout = kiln__take_number(kiln__field(&in, "timeout"));
  job->bounds.bytes = kiln__take_count(kiln__field(&in, "max_size"));
  job->bounds.entries = kiln__take_count(kiln__field(&in, "max_entries"));
  job->summary = kiln__take_bytes(kiln__field(&in, "summary"));
  job->remote_jobs = kiln__take_count(kiln__field(&in, "remote_jobs"));
  job->background = kiln__flag(&in, "background");
  job->time_macros.suffixes = kiln__take_list(kiln__field(&in, "source_suffixes"));
  job->time_macros.zone_paths = kiln__take_list(kiln__field(&in, "zone_paths"));
  if (kiln__has_field(&in, "checkout"))
    job->checkout = kiln__take_text(kiln__field(&in, "checkout"));
  job->watch = kiln__flag(&in, "watch");
  job->keep = kiln__flag(&in, "keep");
  job->alone = kiln__flag(&in, "alone");
  job->lookup_only = kiln__flag(&in, "lookup_only");
  job->verbose = kiln__flag(&in, "verbose");
  if (kiln__has_field(&in, "keep_scratch"))
    job->keep_scratch = kiln__take_text(kiln__field(&in, "keep_scratch"));
  return !in.cursor.bad;
}

bool kiln__is_traced(const kiln__job *job, kiln__tracing tracing) {
  return job->watch && !job->remote_jobs && tracing == KILN__TRACEABLE;
}

bool kiln__takes_shortcut(const kiln__job *job, kiln__tracing tracing) {
  if (!kiln__more(&job->shortcut.steps)) return false;
  if (kiln__is_traced(job, tracing)) return true;
  if (job->needs_watching) return false;
  /* A check verifies only the plan's own steps, and says nothing of the shortcut's. */
  if (kiln__has_check(job)) return false;
  /* With no check, an untraced prerequisite is cached only if the user has turned tracing off. */
  return !job->needs_first || !job->watch;
}

kiln__bytes kiln__job_lookup(const kiln__job *job, kiln__tracing tracing, kiln__snapshot *snapshot,
                             kiln__digest key, kiln__query query, kiln__buffer *room) {
  if (!job->keep || job->keep_scratch) return kiln__text("");
  snapshot->traced = tracing == KILN__TRACED_FROM_OUTSIDE;
  query.search_path = job->search_path;
  query.source = job->watch ? KILN__TRACED : KILN__DECLARED;
  query.is_untraceable = tracing == KILN__UNTRACEABLE;
  return kiln__lookup(snapshot, query, key, room);
}

void kiln__reply_write(kiln__buffer *out, const kiln__reply *reply) {
  size_t start = kiln__open_message(out);
  kiln__put_bytes(kiln__put_field(out, "record"), reply->record);
  kiln__put_text(kiln__put_field(out, "outcome"), reply->compiled ? "compiled" : "cached");
  kiln__put_boolean(kiln__put_field(out, "untraceable"), reply->untraceable);
  kiln__put_number(kiln__put_field(out, "memory"), (double)reply->memory);
  kiln__put_number(kiln__put_field(out, "repairs"), (double)reply->repairs);
  kiln__put_number(kiln__put_field(out, "finished"), reply->finished);
  if (reply->first_seconds > 0)
    kiln__put_number(kiln__put_field(out, "first_seconds"), reply->first_seconds);
  if (reply->group_size)
    kiln__put_number(kiln__put_field(out, "group_size"), (double)reply->group_size);
  kiln__close_list(out, start);
}

bool kiln__reply_read(kiln__bytes message, kiln__reply *reply) {
  kiln__fields in = kiln__read_fields(message);
  reply->record = kiln__take_bytes(kiln__field(&in, "record"));
  reply->compiled = kiln__equal(kiln__take_text(kiln__field(&in, "outcome")), "compiled");
  reply->untraceable = kiln__flag(&in, "untraceable");
  reply->memory = kiln__take_count(kiln__field(&in, "memory"));
  reply->repairs = kiln__take_count(kiln__field(&in, "repairs"));
  reply->finished = kiln__take_number(kiln__field(&in, "finished"));
  bool used_first = kiln__has_field(&in, "first_seconds");
  reply->first_seconds = used_first ? kiln__take_number(kiln__field(&in, "first_seconds")) : 0;
  bool is_grouped = kiln__has_field(&in, "group_size");
  reply->group_size = is_grouped ? kiln__take_count(kiln__field(&in, "group_size")) : 0;
  return !in.cursor.bad;
}

void kiln__reply_failure(kiln__buffer *out, const kiln__job *job, kiln__status status,
                         const char *reason) {
  kiln__buffer record = {0};
  kiln__entry_write(&record, &(kiln__entry){.id.key = job->key,
                                            .status = status,
                                            .reason = reason,
                                            .backend = job->backend,
                                            .name = job->name});
  kiln__reply_write(out, &(kiln__reply){.record = kiln__view(&record)});
  kiln__buffer_free(&record);
}

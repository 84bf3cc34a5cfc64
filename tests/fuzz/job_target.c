/* Fuzzes the parser of job messages. Any job that it accepts can be walked, and replied to. */
#include "fuzz.h"

#include "runner/messages.h"

bool parse(kiln__bytes input) {
  kiln__job job;
  kiln__reply reply;
  kiln__buffer out = {0};
  if (!kiln__job_read(input, &job)) return false;
  kiln__reply_failure(&out, &job, KILN__FAILED, job.search_path);
  require(kiln__reply_read(kiln__view(&out), &reply));
  const kiln__reader lists[] = {
      job.spec.files, job.spec.steps,     job.outputs,        job.env,           job.inputs,
      job.search,     job.shortcut.files, job.shortcut.steps, job.origins,       job.unkeyed,
      job.secrets,    job.spec.worker,    job.check.steps,    job.check.outputs, job.check.unkeyed};
  for (size_t i = 0; i < KILN__COUNT(lists); i++) copy_items(lists[i], &out);
  copy_items(job.group.spec.files, &out);
  copy_items(job.group.spec.steps, &out);
  kiln__buffer_free(&out);
  return true;
}

static void put_list(kiln__buffer *out) {
  size_t list = kiln__open_list(out);
  kiln__put_text(out, "word");
  kiln__close_list(out, list);
}

/* Puts what `put_content` writes, as one text. */
static void put_nested(kiln__buffer *out, void put_content(kiln__buffer *)) {
  kiln__buffer content = {0};
  put_content(&content);
  kiln__put_bytes(out, kiln__view(&content));
  kiln__buffer_free(&content);
}

static void put_plan(kiln__buffer *out) {
  put_list(out);             /* files */
  put_nested(out, put_list); /* steps */
  put_list(out);             /* worker */
  put_list(out);             /* outputs */
  put_list(out);             /* env */
  put_list(out);             /* inputs */
}

static void put_shortcut(kiln__buffer *out) {
  size_t start = kiln__open_message(out);
  kiln__put_digest(kiln__put_field(out, "first_key"), (kiln__digest){{2}});
  put_list(kiln__put_field(out, "files"));
  put_nested(kiln__put_field(out, "steps"), put_list);
  put_list(kiln__put_field(out, "worker"));
  kiln__put_number(kiln__put_field(out, "min_waiting"), 1);
  kiln__put_number(kiln__put_field(out, "cost"), 1);
  kiln__put_number(kiln__put_field(out, "saving"), 1);
  kiln__close_list(out, start);
}

static void put_group(kiln__buffer *out) {
  size_t start = kiln__open_message(out);
  kiln__put_text(kiln__put_field(out, "unit"), "unit");
  kiln__put_text(kiln__put_field(out, "name"), "name");
  kiln__put_text(kiln__put_field(out, "text"), "text");
  put_list(kiln__put_field(out, "files"));
  put_nested(kiln__put_field(out, "steps"), put_list);
  kiln__close_list(out, start);
}

static void put_check(kiln__buffer *out) {
  size_t start = kiln__open_message(out);
  put_nested(kiln__put_field(out, "steps"), put_list);
  put_list(kiln__put_field(out, "outputs"));
  put_list(kiln__put_field(out, "unkeyed"));
  kiln__close_list(out, start);
}

void put_seed(kiln__buffer *out) {
  static const char *const LISTS[] = {"search",  "origins",         "unkeyed",
                                      "secrets", "source_suffixes", "zone_paths"};
  static const char *const TEXTS[] = {"search_path", "backend", "name", "summary"};
  static const char *const NUMBERS[] = {"timeout", "max_size", "max_entries", "remote_jobs"};
  size_t start = kiln__open_message(out);
  kiln__put_digest(kiln__put_field(out, "key"), (kiln__digest){{1}});
  put_nested(kiln__put_field(out, "plan"), put_plan);
  put_nested(kiln__put_field(out, "shortcut"), put_shortcut);
  put_nested(kiln__put_field(out, "group"), put_group);
  put_nested(kiln__put_field(out, "check"), put_check);
  for (size_t i = 0; i < KILN__COUNT(LISTS); i++) put_list(kiln__put_field(out, LISTS[i]));
  for (size_t i = 0; i < KILN__COUNT(TEXTS); i++)
    kiln__put_text(kiln__put_field(out, TEXTS[i]), "text");
  for (size_t i = 0; i < KILN__COUNT(NUMBERS); i++)
    kiln__put_number(kiln__put_field(out, NUMBERS[i]), 1);
  kiln__put_boolean(kiln__put_field(out, "keep"), true);
  kiln__close_list(out, start);
}

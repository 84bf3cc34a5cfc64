#include "fuzz.h"

#include "runner/messages.h"

/* Any job that is accepted can be walked, and answered. */
bool parse(kiln__bytes input) {
  kiln__job job;
  kiln__answer answer;
  kiln__buffer out = {0};
  if (!kiln__job_read(input, &job)) return false;
  kiln__answer_failure(&out, &job, KILN__FAILED, job.search_path);
  require(kiln__answer_read(kiln__view(&out), &answer));
  const kiln__reader lists[] = {
      job.recipe.files, job.recipe.steps,  job.outputs,        job.env,
      job.inputs,       job.search,        job.shortcut.files, job.shortcut.steps,
      job.origins,      job.unkeyed,       job.secrets,        job.recipe.worker,
      job.check.steps,  job.check.outputs, job.check.unkeyed};
  for (size_t i = 0; i < KILN__COUNT(lists); i++) copy_items(lists[i], &out);
  kiln__buffer_free(&out);
  return true;
}

static void put_lists(kiln__buffer *out, int count) {
  while (count--) {
    size_t list = kiln__open_list(out);
    kiln__put_text(out, "word");
    kiln__close_list(out, list);
  }
}

static void put_recipe(kiln__buffer *out) {
  kiln__buffer steps = {0};
  put_lists(&steps, 1);
  put_lists(out, 1);
  kiln__put_bytes(out, kiln__view(&steps));
  put_lists(out, 1);
  kiln__buffer_free(&steps);
}

void put_seed(kiln__buffer *out) {
  kiln__buffer plan = {0};
  put_recipe(&plan);
  put_lists(&plan, 3);
  kiln__put_digest(out, (kiln__digest){{1}});
  kiln__put_bytes(out, kiln__view(&plan));
  size_t shortcut = kiln__open_list(out);
  kiln__put_digest(out, (kiln__digest){{2}});
  put_recipe(out);
  kiln__put_number(out, 0);
  kiln__close_list(out, shortcut);
  put_lists(out, 4);
  for (int i = 0; i < 3; i++) kiln__put_text(out, "text");
  for (int i = 0; i < 6; i++) kiln__put_number(out, 1);
  kiln__put_text(out, "summary");
  kiln__put_number(out, 0);
  size_t check = kiln__open_list(out);
  kiln__put_text(out, "steps");
  put_lists(out, 2);
  kiln__close_list(out, check);
  put_lists(out, 2);
  kiln__put_number(out, 0);
  kiln__buffer_free(&plan);
}

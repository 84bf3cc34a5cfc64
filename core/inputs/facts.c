#include "inputs/facts.h"

#include "inputs/programs.h"

void kiln__put_fact(kiln__buffer *facts, kiln__bytes path, kiln__fact fact) {
  kiln__put_bytes(facts, path);
  kiln__put_bytes(facts, (kiln__bytes){(const char *)&fact, sizeof fact});
}

bool kiln__put_portable_facts(kiln__buffer *out, kiln__bytes facts) {
  kiln__reader in = kiln__read(facts);
  while (kiln__more(&in)) {
    kiln__fact fact;
    kiln__bytes path = kiln__take_bytes(&in);
    kiln__take_fixed(&in, &fact, sizeof fact);
    if (fact.claim != KILN__PROGRAM) fact.hint = 0;
    kiln__put_fact(out, path, fact);
  }
  return !in.bad && !out->failed;
}

kiln__digest kiln__facts_id(kiln__bytes facts) {
  kiln__buffer plain = {0};
  for (kiln__reader in = kiln__read(facts); kiln__more(&in);) {
    kiln__fact fact;
    kiln__bytes path = kiln__take_bytes(&in);
    kiln__take_fixed(&in, &fact, sizeof fact);
    fact.hint = 0;
    kiln__put_fact(&plain, path, fact);
  }
  kiln__digest id = plain.failed ? kiln__unique() : kiln__hash(kiln__view(&plain));
  kiln__buffer_free(&plain);
  return id;
}

static bool is_still_absent(kiln__snapshot *snapshot, kiln__bytes path, kiln__fact *fact) {
  kiln__look *folder = kiln__look_at(snapshot, kiln__parent(path.at));
  uint64_t hint = folder && folder->kind == KILN__FOLDER ? kiln__hint(folder) : 0;
  if (hint && hint == fact->hint && !snapshot->watched) return folder->is_vouching = true;
  fact->hint = hint;
  kiln__look *look = kiln__look_at(snapshot, path);
  return look && look->kind == KILN__ABSENT;
}

static bool has_same_value(kiln__snapshot *snapshot, kiln__look *look, kiln__fact *fact,
                           bool *improved) {
  look->is_vouching = true;
  if (fact->hint && fact->hint == kiln__hint(look) && !snapshot->watched) return true;
  kiln__digest value = kiln__value_of(snapshot, look);
  *improved |= kiln__hint(look) && fact->hint != kiln__hint(look);
  fact->hint = kiln__hint(look);
  return kiln__same(value, fact->value);
}

static bool holds(kiln__snapshot *snapshot, kiln__bytes path, kiln__fact *fact, bool *improved) {
  if (fact->claim == KILN__ABSENT) return is_still_absent(snapshot, path, fact);
  kiln__look *look = kiln__look_at(snapshot, path);
  bool listing = fact->claim == KILN__LISTING;
  if (!look || look->kind != (listing ? KILN__FOLDER : fact->claim)) return false;
  bool has_value = listing || look->kind == KILN__FILE || look->kind == KILN__LINK;
  return !has_value || has_same_value(snapshot, look, fact, improved);
}

const char *kiln__check_facts(kiln__snapshot *snapshot, const char *search_path,
                              kiln__buffer *facts, bool *improved) {
  uint64_t search_hint = kiln__search_hint(search_path);
  for (kiln__reader in = kiln__read(kiln__view(facts)); kiln__more(&in);) {
    kiln__fact fact;
    kiln__bytes path = kiln__take_bytes(&in);
    kiln__take_fixed(&in, &fact, sizeof fact);
    if (in.bad) return "";
    if (fact.claim == KILN__PROGRAM) {
      if (fact.hint == search_hint) continue;
      snapshot->is_partial = true;
      if (!kiln__same(fact.value, kiln__first_matches(search_path, path.at, fact.count)))
        return path.at;
    } else {
      if (!holds(snapshot, path, &fact, improved)) return path.at;
      memcpy(facts->at + (in.at - facts->at) - 1 - sizeof fact, &fact, sizeof fact);
    }
  }
  return facts->failed ? "" : NULL;
}

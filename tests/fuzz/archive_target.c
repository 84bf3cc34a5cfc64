/* Fuzzes the reader of result archives, which come from other machines. */
#include "fuzz.h"

#include "store/archive.h"

static const kiln__digest KEY = {{1}};

static void require_inner(const char *path) {
  require(path[0] && path[0] != '/' && !kiln__equal(path, "..") && !kiln__starts(path, "../") &&
          !strstr(path, "/../") && !(strlen(path) > 2 && kiln__equal(strchr(path, 0) - 3, "/..")));
}

static void require_nodes(kiln__reader nodes) {
  while (kiln__more(&nodes)) {
    kiln__reader node = kiln__take_list(&nodes);
    const char *name = kiln__take_text(&node), *kind = kiln__take_text(&node);
    require_inner(name);
    require(!node.bad && !strchr(name, '/'));
    if (*kind == 'd') require_nodes(node);
  }
}

/* An archive that is accepted must name nothing outside its folder. */
bool parse(kiln__bytes input) {
  kiln__entry entry;
  kiln__reader nodes;
  if (!kiln__read_archive(input, KEY, &entry, &nodes)) return false;
  require_nodes(nodes);
  while (kiln__more(&entry.outputs)) {
    kiln__reader output = kiln__take_list(&entry.outputs);
    require_inner(kiln__take_text(&output));
  }
  return true;
}

static size_t open_node(kiln__buffer *out, const char *name, const char *kind) {
  size_t node = kiln__open_list(out);
  kiln__put_text(out, name);
  kiln__put_text(out, kind);
  return node;
}

void put_seed(kiln__buffer *out) {
  kiln__buffer outputs = {0}, record = {0};
  size_t output = kiln__open_list(&outputs);
  kiln__put_text(&outputs, ".a/b.");
  kiln__put_digest(&outputs, KEY);
  kiln__close_list(&outputs, output);
  kiln__entry entry = {
      .id.key = KEY, .source = KILN__TRACED, .reason = "", .backend = "", .name = ""};
  entry.log = kiln__text("");
  entry.inputs = kiln__read(kiln__text(""));
  entry.outputs = kiln__read(kiln__view(&outputs));
  kiln__entry_write(&record, &entry);
  kiln__put_bytes(out, kiln__view(&record));
  size_t folder = open_node(out, ".a", "d"), file = open_node(out, "b.", "f");
  kiln__put_text(out, "content");
  kiln__close_list(out, file);
  kiln__close_list(out, folder);
  kiln__buffer_free(&outputs);
  kiln__buffer_free(&record);
}

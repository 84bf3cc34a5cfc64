/* Binds the adoption of entries from other checkouts (deps/adoption.h). lua/kiln/base/core.lua
 * documents the method. */
#include "deps/adoption.h"
#include "lua/bind.h"

static const char *const OBSTACLES[] = {
    [KILN__UNUSABLE] = "unusable",
    [KILN__IMMOVABLE] = "immovable",
    [KILN__DIFFERS] = "differs",
    [KILN__NAMED_BY_INPUT] = "named by input",
    [KILN__NAMED_BY_OUTPUT] = "named by output",
};

enum { SOURCE = 2, RECORD, OLD_FOLDER, FOLDER, SEARCH_PATH, KEY, NAME, SUMMARY, OUTPUT };

static int adopt(lua_State *L) {
  kiln__adoption adoption = {.snapshot = kiln__check_snapshot(L),
                             .source = kiln__check_store_at(L, SOURCE),
                             .old_folder = luaL_checkstring(L, OLD_FOLDER),
                             .folder = luaL_checkstring(L, FOLDER),
                             .search_path = luaL_checkstring(L, SEARCH_PATH)};
  bool copies = !lua_isnoneornil(L, KEY);
  kiln__digest key = copies ? kiln__check_digest(L, KEY) : (kiln__digest){0};
  const char *name = copies ? luaL_checkstring(L, NAME) : "";
  kiln__bytes summary = copies ? kiln__check_bytes(L, SUMMARY) : kiln__text("");
  if (!lua_isnoneornil(L, OUTPUT)) adoption.output = kiln__check_bytes(L, OUTPUT);
  kiln__buffer record = {0};
  kiln__obstacle obstacle = kiln__prepare_adoption(&adoption, kiln__check_bytes(L, RECORD));
  if (!obstacle && copies) {
    if (kiln__adopt(&adoption, key, name, &record))
      kiln__store_put(adoption.snapshot->store, KILN__SUMMARIES, key, summary);
    else
      obstacle = KILN__UNUSABLE;
  }
  kiln__adoption_free(&adoption);
  lua_createtable(L, 0, 4);
  if (obstacle) kiln__set_bytes(L, "obstacle", kiln__text(OBSTACLES[obstacle]));
  kiln__set_bytes(L, "culprit", kiln__text(adoption.culprit));
  kiln__set_bytes(L, "base", kiln__text(adoption.move.old_base));
  kiln__push_buffer(L, &record);
  lua_setfield(L, -2, "record");
  return 1;
}

const luaL_Reg kiln__ADOPTION_METHODS[] = {{"adopt", adopt}, {NULL, NULL}};

/* Converts Lua values to and from the wire encoding (base/wire.h), and hashes them.
 *
 * `encode`, `decode` and `digest` accept only strings, numbers and lists, which are all that a
 * stored format may hold. `encode_message` and `decode_message` accept every type of wire's. */
#include "lua/bind.h"

#include <iconv.h>
#include <math.h>
#include <string.h>

enum { DEPTH_MAX = 64, ITEMS_MAX = 1 << 24 };
enum { GAP_BYTES_MIN = 1 << 12 }; /* A shorter string is quicker to copy than to hash apart. */

/* A string that is left out of an encoding, and the offset where it belongs. */
typedef struct {
  kiln__bytes text;
  size_t offset;
} gap;

/* The encoding functions return false on failure. Raising an error would leak the buffer. */
typedef struct {
  kiln__buffer out;
  bool has_all_types;
  bool leaves_gaps; /* Long strings are only listed, since the encoding is only to be hashed. */
  kiln__buffer gaps;
  size_t missing; /* the size of all the gaps */
} encoder;

static bool encode_items(lua_State *L, encoder *to, int depth);

/* A table is a list, unless its field `wire` names another of wire's types. */
static kiln__type type_of_table(lua_State *L) {
  static const char *const NAMES[] = {[KILN__NIL] = "nil",
                                      [KILN__INTEGER] = "integer",
                                      [KILN__MAP] = "map",
                                      [KILN__EXTENSION] = "extension"};
  lua_pushliteral(L, "wire");
  lua_rawget(L, -2);
  const char *name = lua_tostring(L, -1);
  kiln__type type = name ? KILN__NOTHING : KILN__LIST;
  for (size_t i = 0; name && i < KILN__COUNT(NAMES); i++)
    if (NAMES[i] && kiln__equal(name, NAMES[i])) type = (kiln__type)i;
  lua_pop(L, 1);
  return type;
}

/* Lua's C API cannot read an FFI integer, so the table holds the integer's eight bytes. */
static bool encode_integer(lua_State *L, encoder *to) {
  int64_t integer;
  lua_rawgeti(L, -1, 1);
  bool ok = lua_type(L, -1) == LUA_TSTRING && lua_objlen(L, -1) == sizeof integer;
  if (ok) {
    memcpy(&integer, kiln__check_bytes(L, -1).at, sizeof integer);
    kiln__put_integer(&to->out, integer);
  }
  lua_pop(L, 1);
  return ok;
}

static bool encode_table(lua_State *L, encoder *to, int depth) {
  kiln__type type = to->has_all_types ? type_of_table(L) : KILN__LIST;
  if (type == KILN__NOTHING || depth >= DEPTH_MAX) return false;
  if (type == KILN__INTEGER) return encode_integer(L, to);
  if (type == KILN__NIL) {
    kiln__put_nil(&to->out);
    return true;
  }
  size_t start = kiln__open_items(&to->out, type);
  size_t missing_before = to->missing;
  bool ok = encode_items(L, to, depth + 1);
  kiln__close_list_with_gaps(&to->out, start, to->missing - missing_before);
  return ok;
}

static void encode_text(encoder *to, kiln__bytes text) {
  if (!to->leaves_gaps || text.size < GAP_BYTES_MIN) {
    kiln__put_bytes(&to->out, text);
    return;
  }
  kiln__append(&to->gaps, &(gap){text, kiln__put_gap(&to->out, text.size)}, sizeof(gap));
  to->missing += text.size;
}

/* Encodes the value on top of the stack. */
static bool encode_value(lua_State *L, encoder *to, int depth) {
  switch (lua_type(L, -1)) {
  case LUA_TSTRING:
    encode_text(to, kiln__check_bytes(L, -1));
    return true;
  case LUA_TNUMBER:
    kiln__put_number(&to->out, lua_tonumber(L, -1));
    return true;
  case LUA_TTABLE:
    return encode_table(L, to, depth);
  case LUA_TBOOLEAN:
    kiln__put_boolean(&to->out, lua_toboolean(L, -1));
    return to->has_all_types;
  default:
    return false;
  }
}

/* Encodes the items of the table on top of the stack, one after another. */
static bool encode_items(lua_State *L, encoder *to, int depth) {
  bool ok = true;
  int count = (int)lua_objlen(L, -1);
  for (int i = 1; ok && i <= count; i++) {
    lua_rawgeti(L, -1, i);
    ok = encode_value(L, to, depth);
    lua_pop(L, 1);
  }
  return ok;
}

static int fail_to_encode(lua_State *L, encoder *to, int argument) {
  kiln__buffer_free(&to->out);
  kiln__buffer_free(&to->gaps);
  if (to->has_all_types) return luaL_argerror(L, argument, "a value has no type in wire");
  return luaL_argerror(L, argument, "only strings, numbers and lists of them can be encoded");
}

static int encode_argument(lua_State *L, bool has_all_types) {
  encoder to = {.has_all_types = has_all_types};
  luaL_checktype(L, 1, LUA_TTABLE);
  luaL_checkstack(L, DEPTH_MAX + 2, NULL);
  lua_settop(L, 1);
  if (!encode_items(L, &to, 0)) return fail_to_encode(L, &to, 1);
  kiln__push_buffer(L, &to.out);
  return 1;
}

static int encode(lua_State *L) {
  return encode_argument(L, false);
}

static int encode_message(lua_State *L) {
  return encode_argument(L, true);
}

/* Hashes an encoding as if its gaps were filled. Returns false if memory has run out. */
static bool hash_encoding(const encoder *to, kiln__digest *digest) {
  if (to->out.failed || to->gaps.failed) return false;
  if (!to->missing) {
    *digest = kiln__hash(kiln__view(&to->out));
    return true;
  }
  kiln__buffer pieces = {0};
  const gap *gaps = (const gap *)to->gaps.at;
  size_t done = 0;
  for (size_t i = 0; i < to->gaps.size / sizeof *gaps; i++) {
    kiln__bytes pair[] = {{to->out.at + done, gaps[i].offset - done}, gaps[i].text};
    kiln__append(&pieces, pair, sizeof pair);
    done = gaps[i].offset;
  }
  kiln__bytes last = {to->out.at + done, to->out.size - done};
  kiln__append(&pieces, &last, sizeof last);
  *digest = kiln__hash_joined((const kiln__bytes *)pieces.at, pieces.size / sizeof last);
  bool ok = !pieces.failed;
  kiln__buffer_free(&pieces);
  return ok;
}

/* Returns the hash of the arguments' encoding, without building the whole encoding. */
static int digest_of(lua_State *L) {
  encoder to = {.leaves_gaps = true};
  luaL_checkstack(L, DEPTH_MAX + 2, NULL);
  int count = lua_gettop(L);
  for (int i = 1; i <= count; i++) {
    lua_pushvalue(L, i);
    if (!encode_value(L, &to, 0)) return fail_to_encode(L, &to, i);
    lua_pop(L, 1);
  }
  kiln__digest digest;
  bool ok = hash_encoding(&to, &digest);
  kiln__buffer_free(&to.out);
  kiln__buffer_free(&to.gaps);
  if (!ok) return luaL_error(L, "not enough memory");
  kiln__push_bytes(L, kiln__raw(&digest));
  return 1;
}

/* `decode` and `decode_message` take the encoding first. While a message is decoded, the function
 * that revives its extensions is at the bottom of the stack. */
enum { ENCODED = 1, REVIVE = 1 };

static void push_item(lua_State *L, kiln__reader *in, bool has_all_types, int depth);

static void push_list(lua_State *L, kiln__reader items, bool has_all_types, int depth) {
  lua_newtable(L);
  for (int i = 1; kiln__more(&items); i++) {
    push_item(L, &items, has_all_types, depth);
    lua_rawseti(L, -2, i);
  }
}

/* Pushes what the caller's function makes of something that only Lua can make or report. */
static void push_revived(lua_State *L, const char *name, kiln__bytes text) {
  lua_pushvalue(L, REVIVE);
  lua_pushstring(L, name);
  kiln__push_bytes(L, text);
  lua_call(L, 2, 1);
}

static void push_integer(lua_State *L, int64_t integer) {
  static const int64_t EXACT_LIMIT = INT64_C(1) << 53;
  if (integer > -EXACT_LIMIT && integer < EXACT_LIMIT)
    lua_pushnumber(L, (double)integer);
  else
    push_revived(L, "integer", (kiln__bytes){(const char *)&integer, sizeof integer});
}

static void push_map(lua_State *L, kiln__reader items, int depth) {
  lua_newtable(L);
  while (kiln__more(&items)) {
    push_item(L, &items, true, depth);
    bool is_nan = lua_type(L, -1) == LUA_TNUMBER && isnan(lua_tonumber(L, -1));
    if (lua_isnil(L, -1) || is_nan) {
      push_revived(L, "mistake", kiln__text("a table's key is nil or NaN"));
      lua_error(L);
    }
    push_item(L, &items, true, depth);
    lua_rawset(L, -3);
  }
}

static void push_extension(lua_State *L, kiln__reader items, int depth) {
  int count = 0;
  lua_pushvalue(L, REVIVE);
  for (; kiln__more(&items); count++) {
    luaL_checkstack(L, 1, NULL);
    push_item(L, &items, true, depth);
  }
  lua_call(L, count, 1);
}

static void push_item(lua_State *L, kiln__reader *in, bool has_all_types, int depth) {
  kiln__type type = kiln__peek(in);
  if (depth > DEPTH_MAX || (type > KILN__NUMBER && !has_all_types)) type = KILN__NOTHING;
  if (type != KILN__TEXT && type != KILN__NUMBER) luaL_checkstack(L, 5, NULL);
  switch (type) {
  case KILN__TEXT:
    kiln__push_bytes(L, kiln__take_bytes(in));
    break;
  case KILN__NUMBER:
    lua_pushnumber(L, kiln__take_number(in));
    break;
  case KILN__LIST:
    push_list(L, kiln__take_list(in), has_all_types, depth + 1);
    break;
  case KILN__NIL:
    kiln__skip(in);
    lua_pushnil(L);
    break;
  case KILN__BOOLEAN:
    lua_pushboolean(L, kiln__take_boolean(in));
    break;
  case KILN__INTEGER:
    push_integer(L, kiln__take_integer(in));
    break;
  case KILN__MAP:
    push_map(L, kiln__take_items(in, type), depth + 1);
    break;
  case KILN__EXTENSION:
    push_extension(L, kiln__take_items(in, type), depth + 1);
    break;
  case KILN__NOTHING:
    luaL_argerror(L, ENCODED, "malformed encoding");
  }
}

static int decode(lua_State *L) {
  push_list(L, kiln__read(kiln__check_bytes(L, ENCODED)), false, 0);
  return 1;
}

void kiln__push_message(lua_State *L, kiln__bytes message) {
  for (kiln__reader in = kiln__read(message); kiln__more(&in);) {
    luaL_checkstack(L, 1, NULL);
    push_item(L, &in, true, 0);
  }
}

/* Returns each item as a result of its own, so that a nil keeps its place. */
static int decode_message(lua_State *L) {
  kiln__bytes message = kiln__check_bytes(L, ENCODED);
  luaL_checktype(L, 2, LUA_TFUNCTION);
  lua_settop(L, 2);
  lua_insert(L, REVIVE);
  kiln__push_message(L, message);
  return lua_gettop(L) - 2;
}

/* `flatten` turns nested lists, such as a command's arguments, into one list without nil or false.
 * A "word" is a string with no NUL, which is what a program's argument must be. */
typedef struct {
  int count;
  bool all_words;
} flattening;

/* Where flatten keeps its results on the stack. */
enum { FLAT_LIST = 2, STRAY_KEY };

/* Returns the highest index of the table on top of the stack. Unlike the length operator, this sees
 * past a nil. Any key that is not an index is stored at STRAY_KEY. */
static int last_index(lua_State *L) {
  lua_Number last = 0;
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    lua_Number index = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
    luaL_argcheck(L, index <= ITEMS_MAX, 1, "a list is too long");
    if (index < 1 || index != (int)index) {
      lua_pushvalue(L, -2);
      lua_replace(L, STRAY_KEY);
    } else if (index > last) {
      last = index;
    }
  }
  return (int)last;
}

static bool is_word(lua_State *L) {
  size_t size;
  const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tolstring(L, -1, &size) : NULL;
  return text && strlen(text) == size;
}

/* A table with a metatable and only named fields is an object, such as an artifact. */
static bool is_list(lua_State *L) {
  if (!lua_istable(L, -1)) return false;
  if (lua_objlen(L, -1) > 0 || !lua_getmetatable(L, -1)) return true;
  lua_pushnil(L);
  bool is_empty = !lua_next(L, -3);
  lua_pop(L, is_empty ? 1 : 3);
  return is_empty;
}

/* Pops a value, and appends it or its items to the flat list. */
static void flatten_value(lua_State *L, flattening *flat, int depth) {
  bool nests = is_list(L);
  if (!nests && lua_toboolean(L, -1)) {
    flat->all_words &= is_word(L);
    lua_rawseti(L, FLAT_LIST, ++flat->count);
    return;
  }
  luaL_argcheck(L, depth < DEPTH_MAX, 1, "a list holds itself, or is nested too deeply");
  int last = nests ? last_index(L) : 0;
  for (int i = 1; i <= last; i++) {
    lua_rawgeti(L, -1, i);
    flatten_value(L, flat, depth + 1);
  }
  lua_pop(L, 1);
}

/* Returns the flat list, whether all its items are words, and any key that was left out. */
static int flatten(lua_State *L) {
  flattening flat = {0, true};
  lua_settop(L, 1);
  luaL_checkstack(L, DEPTH_MAX + 6, NULL);
  lua_createtable(L, lua_istable(L, 1) ? 2 * (int)lua_objlen(L, 1) : 1, 0);
  lua_pushnil(L);
  lua_pushvalue(L, 1);
  flatten_value(L, &flat, 0);
  lua_pushboolean(L, flat.all_words);
  lua_insert(L, STRAY_KEY);
  return 3;
}

static int hash(lua_State *L) {
  kiln__digest digest = kiln__hash(kiln__check_bytes(L, 1));
  kiln__push_bytes(L, kiln__raw(&digest));
  return 1;
}

/* Takes a text, a size and a count. Joins that many bytes of the hash of each line with its
 * newline, for at most that many lines. */
static int hash_lines(lua_State *L) {
  kiln__bytes text = kiln__check_bytes(L, 1);
  size_t size = (size_t)luaL_checkint(L, 2);
  int count = luaL_checkint(L, 3);
  luaL_argcheck(L, size <= sizeof(kiln__digest), 2, "longer than a hash");
  luaL_Buffer out;
  luaL_buffinit(L, &out);
  for (; text.size > 0 && count > 0; count--) {
    const char *newline = memchr(text.at, '\n', text.size);
    kiln__bytes line = {text.at, newline ? (size_t)(newline - text.at) + 1 : text.size};
    kiln__digest digest = kiln__hash(line);
    luaL_addlstring(&out, kiln__raw(&digest).at, size);
    text.at += line.size;
    text.size -= line.size;
  }
  luaL_pushresult(&out);
  return 1;
}

static int hex(lua_State *L) {
  kiln__hex text;
  lua_pushstring(L, kiln__to_hex(text, kiln__check_digest(L, 1)));
  return 1;
}

/* Returns a text in which each byte that is not valid UTF-8 is replaced by U+FFFD. iconv finds
 * those bytes, because it stops at each of them. */
static int as_utf8(lua_State *L) {
  static const char REPLACEMENT[] = {'\xef', '\xbf', '\xbd'};
  kiln__bytes text = kiln__check_bytes(L, 1);
  size_t capacity = sizeof REPLACEMENT * text.size;
  char *start = lua_newuserdata(L, capacity), *end = start;
  iconv_t filter = iconv_open("UTF-8", "UTF-8");
  if ((intptr_t)filter == -1) return luaL_error(L, "iconv has no UTF-8");
  while (text.size) {
    size_t room = capacity - (size_t)(end - start);
    if (iconv(filter, (char **)&text.at, &text.size, &end, &room) != (size_t)-1) break;
    end = mempcpy(end, REPLACEMENT, sizeof REPLACEMENT);
    text.at++;
    text.size--;
  }
  iconv_close(filter);
  lua_pushlstring(L, start, (size_t)(end - start));
  return 1;
}

void kiln__bind_codec(lua_State *L) {
  static const luaL_Reg FUNCTIONS[] = {
      {"encode", encode},
      {"decode", decode},
      {"encode_message", encode_message},
      {"decode_message", decode_message},
      {"flatten", flatten},
      {"hash", hash},
      {"hash_lines", hash_lines},
      {"hex", hex},
      {"digest", digest_of},
      {"as_utf8", as_utf8},
      {NULL, NULL},
  };
  luaL_setfuncs(L, FUNCTIONS, 0);
}

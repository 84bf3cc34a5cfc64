/* Reads, joins, cuts and writes texts that may be large, with as few copies as possible.
 *
 * Lua's `..`, table.concat and file:read build their result in a buffer that the Lua state then
 * keeps. These functions free theirs at once. They also take a text as a list of pieces, in which a
 * slice refers to part of a string without copying it:
 *
 *   piece = string | { string, from, to? }      positions start at 1, and `to` is included
 */
#include "lua/bind.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { READ_BYTES_MIN = 1 << 12 };
enum { CUT_BYTES_MIN = 256, CUT_DEPTH_MAX = 16 };
/* A text is worth a garbage collection if it has this many bytes, and this share of Lua's heap. */
enum { LARGE_BYTES = 1 << 20, LARGE_SHARE = 8 };

/* Uses Lua's allocator, because malloc may keep a large block resident after it is freed. */
static char *resize(lua_State *L, char *block, size_t old_size, size_t new_size) {
  void *state;
  lua_Alloc allocator = lua_getallocf(L, &state);
  return allocator(state, block, old_size, new_size);
}

/* Frees the large texts that earlier stages have dropped, before another is made. The time that a
 * collection takes is in proportion to the text's size. */
static void make_room(lua_State *L, size_t size) {
  if (size < LARGE_BYTES) return;
  size_t heap = (size_t)lua_gc(L, LUA_GCCOUNT, 0) * 1024;
  if (size >= heap / LARGE_SHARE) lua_gc(L, LUA_GCCOLLECT, 0);
}

static kiln__bytes check_string(lua_State *L, int index) {
  if (lua_type(L, index) != LUA_TSTRING)
    luaL_error(L, "a piece of a text is a string or { string, from, to }");
  return kiln__check_bytes(L, index);
}

/* Returns the bytes of the slice on top of the stack. */
static kiln__bytes check_slice(lua_State *L) {
  for (int i = 1; i <= 3; i++) lua_rawgeti(L, -i, i);
  kiln__bytes text = check_string(L, -3);
  lua_Number from = lua_tonumber(L, -2);
  lua_Number to = lua_isnil(L, -1) ? (lua_Number)text.size : lua_tonumber(L, -1);
  if (!(from >= 1 && from <= to + 1 && to <= (lua_Number)text.size))
    luaL_error(L, "a slice from %f to %f is not within its string", from, to);
  lua_pop(L, 3);
  return (kiln__bytes){text.at + (size_t)from - 1, (size_t)to + 1 - (size_t)from};
}

typedef struct {
  const kiln__bytes *at;
  size_t count;
  size_t size; /* of them all */
} piece_list;

/* Reads the first argument. The result stays valid while the stack holds what this pushes. */
static piece_list check_pieces(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  size_t count = lua_objlen(L, 1);
  kiln__bytes *pieces = lua_newuserdata(L, count * sizeof *pieces);
  size_t size = 0;
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, 1, (int)i + 1);
    pieces[i] = lua_istable(L, -1) ? check_slice(L) : check_string(L, -1);
    size += pieces[i].size;
    lua_pop(L, 1);
  }
  return (piece_list){pieces, count, size};
}

static int joined_size(lua_State *L) {
  lua_pushnumber(L, (lua_Number)check_pieces(L).size);
  return 1;
}

static int join(lua_State *L) {
  piece_list pieces = check_pieces(L);
  make_room(L, pieces.size);
  char *block = resize(L, NULL, 0, pieces.size + 1);
  if (!block) return luaL_error(L, "not enough memory");
  char *end = block;
  for (size_t i = 0; i < pieces.count; i++) end = mempcpy(end, pieces.at[i].at, pieces.at[i].size);
  lua_pushlstring(L, block, pieces.size);
  resize(L, block, pieces.size + 1, 0);
  return 1;
}

/* Takes pieces and the path of a new file. Returns the file's digest. */
static int write_joined(lua_State *L) {
  const char *path = luaL_checkstring(L, 2);
  piece_list pieces = check_pieces(L);
  if (!kiln__is_size_allowed(pieces.size)) {
    errno = EFBIG;
    return kiln__push_result(L, false);
  }
  int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (fd < 0) return kiln__push_result(L, false);
  bool ok = true;
  for (size_t i = 0; ok && i < pieces.count; i++) ok = kiln__write_all(fd, pieces.at[i]);
  if (close(fd) != 0 || !ok) return kiln__push_result(L, false);
  kiln__digest digest = kiln__hash_joined(pieces.at, pieces.count);
  kiln__push_bytes(L, kiln__raw(&digest));
  return 1;
}

/* Appends the bytes from `*done` to `at` to the list on top of the stack. */
static void cut_at(lua_State *L, const char **done, const char *at) {
  if (at == *done) return;
  lua_pushlstring(L, *done, (size_t)(at - *done));
  lua_rawseti(L, -2, (int)lua_objlen(L, -2) + 1);
  *done = at;
}

/* A text may hold an encoding itself, so it is searched for as long as it looks like one. */
static void cut_items(lua_State *L, const char **done, kiln__reader in, int depth) {
  for (kiln__type type; depth < CUT_DEPTH_MAX && (type = kiln__peek(&in)) != KILN__NOTHING;) {
    kiln__reader item = kiln__take_items(&in, type);
    if (kiln__rest(item).size < CUT_BYTES_MIN) continue;
    if (type == KILN__TEXT) cut_at(L, done, item.at);
    cut_items(L, done, item, depth + 1);
    if (type == KILN__TEXT) cut_at(L, done, item.end);
  }
}

/* Cuts an encoding (base/wire.h) into pieces, around each long text. Lua keeps one copy of equal
 * strings, so encodings that are kept in this form share whatever they have in common. */
static int cut(lua_State *L) {
  kiln__reader in = kiln__read(kiln__check_bytes(L, 1));
  const char *done = in.at;
  lua_newtable(L);
  cut_items(L, &done, in, 0);
  cut_at(L, &done, in.end);
  return 1;
}

/* Reads until the end of a file, or until `text` has `limit` bytes. Lua's allocator owns `text`.
 * A signal fails the read, so that the user can interrupt a wait for a pipe. */
static bool read_some(lua_State *L, int fd, size_t limit, kiln__buffer *text) {
  struct stat info;
  if (fstat(fd, &info) != 0) return false;
  size_t wanted = (size_t)info.st_size + READ_BYTES_MIN;
  while (text->size < limit) {
    if (text->size == text->capacity) {
      size_t capacity = wanted < limit ? wanted : limit;
      char *grown = resize(L, text->at, text->capacity, capacity);
      errno = ENOMEM;
      if (!grown) return false;
      text->at = grown;
      text->capacity = capacity;
      wanted *= 2;
    }
    ssize_t size = read(fd, text->at + text->size, text->capacity - text->size);
    if (size <= 0) return size == 0;
    text->size += (size_t)size;
  }
  return true;
}

/* Takes a path, and perhaps the most bytes to read. */
static int read_file(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  size_t limit = (size_t)luaL_optinteger(L, 2, PTRDIFF_MAX);
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return luaL_fileresult(L, false, path);
  kiln__buffer text = {0};
  bool ok = read_some(L, fd, limit, &text);
  int error = errno;
  close(fd);
  if (ok) kiln__push_bytes(L, kiln__view(&text));
  resize(L, text.at, text.capacity, 0);
  errno = error;
  return ok ? 1 : luaL_fileresult(L, false, path);
}

void kiln__bind_texts(lua_State *L) {
  static const luaL_Reg FUNCTIONS[] = {
      {"read", read_file},
      {"join", join},
      {"cut", cut},
      {"joined_size", joined_size},
      {"write_joined", write_joined},
      {NULL, NULL},
  };
  luaL_setfuncs(L, FUNCTIONS, 0);
}

/* Loads the interpreter, and keeps its Lua apart from any other Lua that the host has. */
#include "embed/linking.h"

#include <dlfcn.h>
#include <stdlib.h>

static const char LUAJIT[] = "libluajit-5.1.so.2", LMDB[] = "liblmdb.so.0";

/* The portable build links LuaJIT and LMDB into the interpreter, and hides their symbols. */
#ifdef KILN_PORTABLE
static const bool IS_LUA_HIDDEN = true;
#else
static const bool IS_LUA_HIDDEN = false;
#endif

static kiln__path own_path;

/* This runs when libkiln is loaded, because the name that it was loaded by may be relative, and the
 * host may change its working folder. */
__attribute__((constructor)) static void find_own_path(void) {
  Dl_info self;
  if (!dladdr(own_path, &self) || !realpath(self.dli_fname, own_path)) own_path[0] = '\0';
}

/* Whether the host exports a Lua that is not kiln's LuaJIT. Lua's symbols have no versions, so
 * LuaJIT's calls to its own functions would then go to the host's Lua. */
static bool has_other_lua(void) {
  static const char *const SYMBOLS[] = {"lua_settop", "lua_newstate", "lua_pushstring"};
  void *ours = dlopen(LUAJIT, RTLD_LAZY | RTLD_NOLOAD);
  bool found = false;
  for (size_t i = 0; i < KILN__COUNT(SYMBOLS); i++) {
    void *first = dlsym(RTLD_DEFAULT, SYMBOLS[i]);
    found |= first && first != (ours ? dlsym(ours, SYMBOLS[i]) : NULL);
  }
  if (ours) dlclose(ours);
  return found;
}

/* These sanitizers abort a process that uses RTLD_DEEPBIND. */
static bool has_sanitizer(void) {
  return dlsym(RTLD_DEFAULT, "__asan_init") || dlsym(RTLD_DEFAULT, "__tsan_init");
}

bool kiln__link(kiln__linkage *linkage, kiln__path error) {
  kiln__path folder, path;
  bool clashes = !IS_LUA_HIDDEN && has_other_lua();
  if (clashes && has_sanitizer()) {
    kiln__format(error,
                 "the host exports another Lua, and its sanitizer forbids keeping that apart");
    return false;
  }
  kiln__format(folder, "%.*s", (int)kiln__parent(own_path).size, own_path);
  kiln__format(linkage->prefix, "%.*s", (int)kiln__parent(folder).size, folder);
  /* An open engine has a thread in this library, which a dlclose must not unmap. */
  linkage->own_handle = dlopen(own_path, RTLD_LAZY | RTLD_NOLOAD);
  /* LMDB is loaded first, without RTLD_DEEPBIND. It frees memory that the C library allocates, so
   * it must use the host's allocator if the host has one. */
  if (clashes) linkage->lmdb_handle = dlopen(LMDB, RTLD_NOW);
  kiln__join(path, folder, "kiln/interpreter.so");
  linkage->interpreter_handle = dlopen(path, RTLD_NOW | (clashes ? RTLD_DEEPBIND : 0));
  if (linkage->interpreter_handle)
    linkage->interpreter = dlsym(linkage->interpreter_handle, KILN__INTERPRETER);
  if (!linkage->interpreter) kiln__format(error, "%.4000s", dlerror());
  return linkage->interpreter;
}

void kiln__unlink(kiln__linkage *linkage) {
  if (linkage->interpreter_handle) dlclose(linkage->interpreter_handle);
  if (linkage->lmdb_handle) dlclose(linkage->lmdb_handle);
  if (linkage->own_handle) dlclose(linkage->own_handle);
}

#include "embed/linking.h"

#include <dlfcn.h>
#include <stdlib.h>

static const char LUAJIT[] = "libluajit-5.1.so.2", LMDB[] = "liblmdb.so.0";

static kiln__path own_path;

/* At once, since the name that it was loaded by may be relative. */
__attribute__((constructor)) static void find_own_path(void) {
  Dl_info self;
  if (!dladdr(own_path, &self) || !realpath(self.dli_fname, own_path)) own_path[0] = '\0';
}

/* Lua's symbols have no versions, so LuaJIT's calls to itself would go to any other Lua's. */
static bool has_other_lua(void) {
  static const char *const LANDMARKS[] = {"lua_settop", "lua_newstate", "lua_pushstring"};
  void *ours = dlopen(LUAJIT, RTLD_LAZY | RTLD_NOLOAD);
  bool found = false;
  for (size_t i = 0; i < KILN__COUNT(LANDMARKS); i++) {
    void *first = dlsym(RTLD_DEFAULT, LANDMARKS[i]);
    found |= first && first != (ours ? dlsym(ours, LANDMARKS[i]) : NULL);
  }
  if (ours) dlclose(ours);
  return found;
}

static bool has_sanitizer(void) {
  return dlsym(RTLD_DEFAULT, "__asan_init") || dlsym(RTLD_DEFAULT, "__tsan_init");
}

bool kiln__link(kiln__linkage *linkage, kiln__path error) {
  kiln__path folder, path;
  bool clashes = has_other_lua();
  if (clashes && has_sanitizer()) {
    kiln__format(error,
                 "the host exports another Lua, and its sanitizer forbids keeping that apart");
    return false;
  }
  kiln__format(folder, "%.*s", (int)kiln__parent(own_path).size, own_path);
  kiln__format(linkage->prefix, "%.*s", (int)kiln__parent(folder).size, folder);
  /* An open engine has a thread in this library, which a dlclose must not unmap. */
  linkage->handles[0] = dlopen(own_path, RTLD_LAZY | RTLD_NOLOAD);
  /* LMDB frees what the C library allocates, so it must not be bound past the host's allocator. */
  linkage->handles[1] = clashes ? dlopen(LMDB, RTLD_NOW) : NULL;
  void *handle = linkage->handles[2] = dlopen(kiln__join(path, folder, "kiln/interpreter.so"),
                                              RTLD_NOW | (clashes ? RTLD_DEEPBIND : 0));
  linkage->interpreter = handle ? dlsym(handle, KILN__INTERPRETER) : NULL;
  if (!linkage->interpreter) kiln__format(error, "%.4000s", dlerror());
  return linkage->interpreter;
}

void kiln__unlink(kiln__linkage *linkage) {
  for (size_t i = KILN__COUNT(linkage->handles); i--;)
    if (linkage->handles[i]) dlclose(linkage->handles[i]);
}

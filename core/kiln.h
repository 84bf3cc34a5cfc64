/* kiln: compile source text with real toolchains, cache the results and load them.
 *
 * libkiln is the core as a LuaJIT module; `require "kiln"` loads it. It never exits, prints or
 * aborts, never forks its host, and leaves the host's signal handlers alone. */
#ifndef KILN_H
#define KILN_H

#define KILN_VERSION "0.1.0"
#define KILN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

struct lua_State;

/* Pushes the table of the core's services. */
KILN_API int luaopen_kiln_core(struct lua_State *L);

#ifdef __cplusplus
}
#endif

#endif

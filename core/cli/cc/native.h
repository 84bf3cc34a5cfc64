/* Gives the Lua side of kiln-cc the mechanisms of core/cc, as the module kiln.native.cc.
 * lua/kiln/front/cc/native.lua documents its functions. */
#pragma once

#include <lua.h>

int kiln__open_cc(lua_State *L);
/* Ends this process, unless it is left to this process to run the command. */
void kiln__end_if_done(void);

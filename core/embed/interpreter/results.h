/* Encodes the values that Lua gives to a host. A result may be a long list, and every call has
 * one, so its walk is in C. It follows the rules of `fold` in lua/kiln/base/plain.lua: keys are in
 * order, and a table with methods is not plain data. */
#pragma once

#include <lua.h>

/* Implements kiln.HostLink's `encode`, which lua/kiln/front/embed/values.lua describes. */
int kiln__encode_result(lua_State *L);

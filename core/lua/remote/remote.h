/* What the courier needs beyond the core. lua/kiln/remote/native.lua documents it. */
#pragma once

#include "lua/bind.h"

KILN_API int luaopen_kiln_courier(lua_State *L);

extern const luaL_Reg kiln__LINE_FUNCTIONS[], kiln__SEAL_FUNCTIONS[], kiln__FOLDER_FUNCTIONS[];

/* The C module that only the remote helper loads. It has the helper's channel to its host, digests
 * and compression, and file operations for a shared folder. It is separate from the core so that no
 * host loads OpenSSL or zstd. lua/kiln/remote/native.lua documents its functions. */
#pragma once

#include "lua/bind.h"

KILN_API int luaopen_kiln_remote(lua_State *L);

extern const luaL_Reg kiln__CRYPTO_FUNCTIONS[], kiln__FOLDER_FUNCTIONS[], kiln__SOCKET_FUNCTIONS[];

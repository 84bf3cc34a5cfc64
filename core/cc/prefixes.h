/* Lets kiln-cc serve a hit without starting Lua, which would take as long as all the rest.
 *
 * A command's key is the hash of a prefix, its arguments and its folder. The prefixes come from the
 * settings and the environment, by rules that only Lua has. But the commands of a build share their
 * environment, so Lua works the prefixes out for the first, and stores them for the others:
 *
 *   name = the hash of all that a prefix can depend on in this process
 *   blob = [prefix...] [(path stat-hash)...]      the paths are of files that Lua's answer rests on
 *
 * These are wire items. An absent file has the stat hash 0. */
#pragma once

#include "store/store.h"

/* What a command can learn of its standard streams without using them. */
typedef struct {
  int is_merged; /* Standard output and error are one file. */
  int widths[3]; /* of each stream's terminal, or -1 */
} kiln__streams;

kiln__streams kiln__describe_streams(void);
/* Stores the prefixes for this process's surroundings. `paths` are wire texts. */
void kiln__remember_prefixes(kiln__store *store, const char *folder, kiln__reader prefixes,
                             kiln__reader paths);
/* Returns the prefixes that were stored for the same surroundings, or none. They lie in `room`. */
kiln__reader kiln__recall_prefixes(kiln__store *store, const char *folder, kiln__buffer *room);
/* Returns the key that lua/kiln/front/cc/invocations.lua gives to a command. */
kiln__digest kiln__command_key(kiln__digest prefix, char **argv, const char *folder);

/* Lets kiln-cc serve a hit without starting Lua, which would take as long as all the rest.
 *
 * A command's key is the hash of a prefix, its arguments and its folder. The prefixes come from the
 * settings and the environment, by rules that only Lua has. But the commands of a build share their
 * environment, so Lua works the prefixes out for the first, and stores them for the others:
 *
 *   name  = the hash of the folder, the umask, the streams and the variables' names
 *   blob  = [group...] [(path stat-hash)...]     the paths are of files that Lua's answer rests on
 *   group = [mask [prefix...] digest]
 *
 * These are wire items. A group's mask has a byte for each variable, which is "1" if its prefixes
 * may depend on the variable's value. The group is valid while those values have its digest. So a
 * variable that changes for each build, such as a CI job's id, need not cost a start of Lua. An
 * absent file has the stat hash 0. */
#pragma once

#include "store/store.h"

/* What a command can learn of its standard streams without using them. */
typedef struct {
  int is_merged; /* Standard output and error are one file. */
  int widths[3]; /* of each stream's terminal, or -1 */
} kiln__streams;

kiln__streams kiln__describe_streams(void);
/* Stores groups, given without their digests, for this process's surroundings. `paths` are wire
 * texts. */
void kiln__remember_prefixes(kiln__store *store, const char *folder, kiln__reader groups,
                             kiln__reader paths);
/* Appends the prefixes of the stored groups that are valid here. Returns whether all of them
 * are. */
bool kiln__recall_prefixes(kiln__store *store, const char *folder, kiln__buffer *prefixes);
/* Returns the key that lua/kiln/front/cc/invocations.lua gives to a command. */
kiln__digest kiln__command_key(kiln__digest prefix, char **argv, const char *folder);

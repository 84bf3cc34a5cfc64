/* Packs an entry and its outputs into one string, a result archive, for a remote cache. The entry's
 * manifests travel separately, so that a client can check them before it downloads any output.
 *
 *   archive = record node...           one node for each name in the entry's folder
 *   record  = text                     the entry's record (entry.h)
 *   node    = [name "f" content]       a file
 *           | [name "x" content]       an executable file
 *           | [name "d" node...]       a folder
 *
 * These are wire items (base/wire.h), and brackets mark a list. An archive from another machine may
 * hold anything. So the format has no links, no modes and no paths, only single names, and nothing
 * in it can reach outside the entry's folder. */
#pragma once

#include "store/entry.h"

enum { KILN__ARCHIVE_MAX = 512 << 20 };

/* Appends the archive of the entry whose record is given. Returns false if the entry should not be
 * shared: it is a failure, uncacheable, damaged or too large. */
bool kiln__pack_archive(kiln__store *store, kiln__bytes record, kiln__buffer *archive);
/* Whether an archive is well formed and belongs to `key`. `entry` receives its record and `nodes`
 * its nodes; both borrow from `archive`. */
bool kiln__read_archive(kiln__bytes archive, kiln__digest key, kiln__entry *entry,
                        kiln__reader *nodes);
/* Publishes an entry whose outputs are some well-formed nodes, and sets its variant and size. */
bool kiln__publish_nodes(kiln__store *store, kiln__entry *entry, kiln__reader nodes);
/* Publishes an archive's entry in the store, if its outputs match the digests in its record. errno
 * is EBADMSG if the archive is at fault. */
bool kiln__unpack_archive(kiln__store *store, kiln__bytes archive, kiln__digest key);

/* Dropping the records that no entry needs any more. */
#pragma once

#include "store/entry.h"
#include "store/pass.h"

/* Notes, within the transaction that adds an entry, that its sets of facts are needed. A collection
 * that is under way may already have passed the entry's place. */
void kiln__note_needs(kiln__index *index, const kiln__entry *entry);
/* Also thins out the digests of files. */
void kiln__collect_garbage(kiln__pass *pass);

/* Whether an entry's outputs are as they were stored. Only reading them can tell: a failing disk
 * moves no timestamp. */
#pragma once

#include "store/entry.h"

bool kiln__output_matches(const char *path, kiln__digest digest);
/* All of a list of outputs, in any folder. */
bool kiln__folder_matches(const char *folder, kiln__reader outputs);
/* The same, in the entry's own. */
bool kiln__outputs_match(const kiln__store *store, const kiln__entry *entry);

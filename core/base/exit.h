/* Clearing up in a process that exits without closing what it has open. */
#pragma once

/* Removes a folder when this process exits or unloads the core. A forked child leaves it alone. */
void kiln__remove_at_exit(const char *folder);

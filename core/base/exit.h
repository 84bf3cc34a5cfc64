/* Removes temporary folders for a host that exits without closing kiln. */
#pragma once

/* Removes `folder` when this process exits or unloads the core. The exit of a forked child leaves
 * the folder alone. */
void kiln__remove_at_exit(const char *folder);

/* What both of kiln-cc's programs do when they cannot serve a command: they hand it on, so that no
 * fault of the cache's can break a build. */
#pragma once

/* Replaces this process with the command, or exits as a shell would if that cannot be done. */
_Noreturn void kiln__run_bare(char **command);
/* Has a crash call `hand_on`, which must not return. LMDB trusts its pages, so a damaged index can
 * crash its reader. The cache's files may also be larger than the caller's limit on file size. */
void kiln__on_crash(void (*hand_on)(int));
/* Blocks the signals that were blocked when kiln__on_crash was called, and no others. */
void kiln__restore_signal_mask(void);

/* Points an ELF file at a library that has moved, as `patchelf --replace-needed` does.
 *
 * A library with no soname is recorded by its full path in whatever is linked to it, and the
 * dynamic loader has no way to redirect a full path. A bundle serves such files on machines where
 * that path does not exist and cannot be made. */
#pragma once

#include "base/buffer.h"

/* Replaces the name `from` by `to` in the DT_NEEDED entries of the ELF file in `image`. Returns
 * false, and changes nothing, if the file needs no library of that name, if it is no well-formed
 * ELF file of this machine's class, or if `to` is longer than `from`. */
bool kiln__replace_needed(char *image, size_t size, const char *from, const char *to);

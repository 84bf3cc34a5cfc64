/* Translates a system call that names a path into uses of that path (kiln__use), and reports them
 * to the recorder. */
#pragma once

#include "tracer/syscalls.h"
#include "tracer/tracee.h"

/* Reports the path that `row` locates among the arguments of the thread's call. */
void kiln__note_path_call(const kiln__stop *at, const kiln__call_row *row);
/* Checks, after the call, that it found what the recorder had found just before it. Otherwise the
 * file system changed in between, and the result is uncacheable. */
void kiln__confirm_path(const kiln__stop *at, bool has_succeeded);
/* Reports the files that the kernel mapped for a tracee's new program. They include any interpreter
 * that binfmt_misc added. */
void kiln__note_image(const kiln__stop *at);

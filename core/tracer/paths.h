/* The system calls that name paths, and what each means to the recorder. */
#pragma once

#include "tracer/syscalls.h"
#include "tracer/tracee.h"

void kiln__note_path_call(const kiln__stop *at, const kiln__call_row *row);
/* Checks, once the call is done, that it found what the recorder had found just before. */
void kiln__confirm_path(const kiln__stop *at, bool has_succeeded);
/* Notes the files that the kernel mapped for a tracee's new program, which binfmt_misc may add to.
 */
void kiln__note_image(const kiln__stop *at);

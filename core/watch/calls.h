/* The system calls that name paths: a filter that stops a process at them, and what each means. */
#pragma once

#include "inputs/recorder.h"

/* Makes this process and its descendants stop for their tracer. Safe between fork and exec. */
void kiln__install_filter(void);
/* Notes the call at which a tracee has stopped. Returns false if the kernel would not say which. */
bool kiln__note_call(kiln__recorder *recorder, pid_t pid);
/* Notes the files that the kernel mapped for a tracee's new program, with no call of its own. */
void kiln__note_image(kiln__recorder *recorder, pid_t pid);

/* The seccomp filter that stops a step at every call but those that the table lets pass. */
#pragma once

/* Makes this process and its descendants stop for their tracer. Safe between fork and exec. */
void kiln__install_filter(void);

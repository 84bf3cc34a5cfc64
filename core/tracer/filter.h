/* Builds the seccomp filter that makes tracing cheap. The system calls that syscalls.h lists as
 * passing run at full speed, and every other call stops for the tracer. */
#pragma once

#include "deps/in_place.h"

/* Installs the filter in this process and its future descendants. It is safe to call between fork
 * and exec. If Linux refuses the filter, the tracer notices that execve causes no stop.
 * `inherited` is NULL unless the command runs in place. */
void kiln__install_filter(const kiln__inherited *inherited);

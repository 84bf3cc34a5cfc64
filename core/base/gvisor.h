/* gVisor is a sandbox that implements Linux's system calls itself. Where it lacks a call, kiln
 * tries the call and falls back. This file is for the ways in which gVisor differs silently:
 *
 * - It numbers inodes in the order in which they are first used, afresh in each sandbox.
 * - A write through a mapping moves no timestamp, unless the host is asked for every stat.
 * - Its locks bind only the processes of one sandbox. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

bool kiln__is_gvisor(void);

/* Returns a time in nanoseconds that is the same for all of this sandbox's processes, and for no
 * other sandbox. Returns 0 if there is none, or if this is not gVisor. */
int64_t kiln__gvisor_id(void);

/* Returns a time in nanoseconds before which this sandbox changed no file. */
int64_t kiln__gvisor_start(void);

/* Whether a device is one of gVisor's shared mounts, as a container's volumes are by default. The
 * host and other sandboxes may use its files meanwhile, so gVisor caches nothing of them. */
bool kiln__is_gvisor_volume(dev_t device);

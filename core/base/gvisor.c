/* Recognises gVisor by uname, and reads the rest from its /proc. */
#include "base/gvisor.h"

#include "base/clock.h"
#include "base/files.h"

#include <sys/sysmacros.h>
#include <sys/utsname.h>

/* The release that gVisor reports has changed over the years, but this has not. */
static const char VERSION[] = "#1 SMP Sun Jan 10 15:06:54 PST 2016";

/* This covers the drift between gVisor's two clocks. */
static const int64_t MARGIN_NANOSECONDS = 1000000000;

bool kiln__is_gvisor(void) {
  static _Atomic int known = -1;
  struct utsname system;
  if (known < 0) known = uname(&system) == 0 && kiln__equal(system.version, VERSION);
  return known;
}

/* /proc has the time at which it was mounted. */
int64_t kiln__gvisor_id(void) {
  struct stat info;
  return kiln__is_gvisor() && stat("/proc", &info) == 0 ? kiln__nanoseconds(info.st_ctim) : 0;
}

/* The uptime would mislead if the clock has been set forward, and /proc if it was mounted again. */
int64_t kiln__gvisor_start(void) {
  int64_t boot = kiln__clock(CLOCK_REALTIME) - kiln__clock(CLOCK_BOOTTIME);
  int64_t mounted = kiln__gvisor_id();
  return (mounted && mounted < boot ? mounted : boot) - MARGIN_NANOSECONDS;
}

typedef struct {
  kiln__path device; /* its field in mountinfo, with what comes before and after */
  bool is_shared;
} volume_search;

/* A line of mountinfo has the device as its third field, and the options as its last. */
static bool try_mount(void *context, char *line) {
  volume_search *search = context;
  const char *rest = strstr(line, search->device);
  search->is_shared = rest && strstr(rest, ",cache=remote_revalidating");
  return !rest;
}

bool kiln__is_gvisor_volume(dev_t device) {
  if (!kiln__is_gvisor()) return false;
  volume_search search = {0};
  kiln__format(search.device, " %u:%u /", major(device), minor(device));
  kiln__each_line("/proc/self/mountinfo", try_mount, &search);
  return search.is_shared;
}

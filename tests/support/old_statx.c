/* Preloaded, this makes statx answer as Linux 5.3 does: with no mount id of either kind. */
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int statx(int folder, const char *path, int flags, unsigned mask, struct statx *info) {
  if (syscall(SYS_statx, folder, path, flags, mask, info) != 0) return -1;
  info->stx_mask &= STATX_BASIC_STATS | STATX_BTIME;
  info->stx_mnt_id = 0;
  return 0;
}

/* Compares the type that statfs reports with those of the known network file systems. */
#include "base/network.h"

#include "base/files.h"
#include "base/gvisor.h"

#include <errno.h>
#include <stdint.h>
#include <sys/statfs.h>
#include <unistd.h>

static const uint32_t TYPES[] = {
    0x6969,     /* NFS */
    0x0bd00bd0, /* Lustre */
    0x47504653, /* GPFS */
    0x19830326, /* BeeGFS */
    0xaad7aaea, /* PanFS */
    0x00c36400, /* Ceph */
    0x517b,     /* SMB */
    0xfe534d42, /* SMB2 */
    0xff534d42, /* CIFS */
    0x5346414f, /* OpenAFS */
    0x6b414653, /* the kernel's AFS */
};

/* Sandboxes that share a volume do not see each other's locks. */
static bool is_writable_volume(const char *path) {
  struct stat info;
  return kiln__is_gvisor() && access(path, W_OK) == 0 && stat(path, &info) == 0 &&
         kiln__is_gvisor_volume(info.st_dev);
}

bool kiln__is_on_network(const char *path) {
  struct statfs mount;
  kiln__path nearest;
  kiln__format(nearest, "%s", path);
  while (statfs(nearest, &mount) != 0) {
    if (errno != ENOENT || nearest[0] != '/') return false;
    nearest[kiln__parent(nearest).size] = '\0';
  }
  for (size_t i = 0; i < KILN__COUNT(TYPES); i++)
    if ((uint32_t)mount.f_type == TYPES[i]) return true;
  return is_writable_volume(nearest);
}

/* Compares a loaded library with a file in two ways: by the inode behind its mapping, and by its
 * ELF notes. */
#include "loader/image.h"

#include "base/procfs.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

enum { NOTES_MAX = 1024 };

typedef struct {
  const ElfW(Phdr) * at;
  size_t count;
} segments;

/* Returns a loaded library's program headers. Linkers put them at the start of the first segment;
 * if they are elsewhere, the list is empty. */
static segments segments_of(const struct link_map *loaded) {
  struct dl_find_object found;
  if (_dl_find_object(loaded->l_ld, &found) != 0) return (segments){0};
  const ElfW(Ehdr) *header = found.dlfo_map_start;
  if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0) return (segments){0};
  size_t end = header->e_phoff + header->e_phnum * sizeof(ElfW(Phdr));
  if (end > (size_t)getpagesize()) return (segments){0};
  return (segments){(const void *)((const char *)header + header->e_phoff), header->e_phnum};
}

/* Finds the mapped file's name in constant time. The lookup needs a mapping's exact bounds, so it
 * fails if the kernel has split or merged the mapping. */
static bool name_from_map_files(const struct link_map *loaded, segments list, kiln__path name) {
  uintptr_t page = (uintptr_t)getpagesize();
  for (const ElfW(Phdr) *each = list.at; list.count--; each++) {
    if (each->p_type != PT_LOAD) continue;
    kiln__path link;
    uintptr_t start = loaded->l_addr + each->p_vaddr;
    uintptr_t end = start + each->p_filesz + page - 1;
    kiln__format(link, "/proc/self/map_files/%lx-%lx", start / page * page, end / page * page);
    if (kiln__read_link(link, name)) return true;
  }
  return false;
}

static void take_name(void *name, const char *file, bool holds_address) {
  if (holds_address) kiln__format(name, "%s", file);
}

/* Finds the mapped file's name by reading all of the process's mappings, which is slow. */
static bool name_from_maps(const struct link_map *loaded, kiln__path name) {
  name[0] = '\0';
  kiln__procfs_mappings("/proc/self/maps", (uintptr_t)loaded->l_ld, take_name, name);
  return name[0];
}

/* The kernel adds " (deleted)" to the name of a mapped file that has been replaced, so stat then
 * fails. If no name can be found, the library is assumed to match. */
static bool is_mapped_from(const struct link_map *loaded, segments list, const struct stat *file) {
  kiln__path name;
  struct stat mapped;
  if (!name_from_map_files(loaded, list, name) && !name_from_maps(loaded, name)) return true;
  return stat(name, &mapped) == 0 && mapped.st_dev == file->st_dev && mapped.st_ino == file->st_ino;
}

/* The notes hold the build id. It tells files apart where their names cannot: under a later mount,
 * or without /proc. */
static bool has_same_notes(const struct link_map *loaded, segments list, int fd) {
  char stored[NOTES_MAX];
  for (const ElfW(Phdr) *each = list.at; list.count--; each++) {
    if (each->p_type != PT_NOTE || !each->p_vaddr || each->p_filesz > sizeof stored) continue;
    const void *notes = (const void *)(loaded->l_addr + each->p_vaddr); // NOLINT(*-int-to-ptr)
    ssize_t size = pread(fd, stored, each->p_filesz, (off_t)each->p_offset);
    if (size != (ssize_t)each->p_filesz || memcmp(stored, notes, each->p_filesz) != 0) return false;
  }
  return true;
}

/* gVisor counts a link for a memfd, but no file with a name can be sealed against writing. */
static bool is_sealed(int fd) {
  int seals = fcntl(fd, F_GET_SEALS);
  return seals > 0 && (seals & F_SEAL_WRITE);
}

bool kiln__is_image_of(const struct link_map *loaded, const char *path) {
  struct stat file;
  int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return true;
  segments list = segments_of(loaded);
  bool has_name = fstat(fd, &file) == 0 && file.st_nlink; /* A memfd has no name. */
  bool is_other_file = has_name && !is_mapped_from(loaded, list, &file) && !is_sealed(fd);
  bool matches = !is_other_file && has_same_notes(loaded, list, fd);
  close(fd);
  return matches;
}

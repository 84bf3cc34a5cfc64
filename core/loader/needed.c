/* Replaces the name of a library that an ELF file needs. The file may come from anywhere, so each
 * offset in it is checked, and each structure is copied out, as it may be misaligned. */
#include "loader/needed.h"

#include <link.h>

static bool is_within(size_t file_size, size_t offset, size_t size) {
  return offset <= file_size && size <= file_size - offset;
}

static bool read_at(kiln__bytes file, size_t offset, void *out, size_t size) {
  if (!is_within(file.size, offset, size)) return false;
  memcpy(out, file.at + offset, size);
  return true;
}

/* Finds the dynamic section, and the string table that its entries refer to. */
static bool find_sections(kiln__bytes file, ElfW(Shdr) * dynamic, ElfW(Shdr) * strings) {
  ElfW(Ehdr) header;
  if (!read_at(file, 0, &header, sizeof header)) return false;
  if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return false;
  if (header.e_shentsize != sizeof *dynamic) return false;
  for (size_t i = 0; i < header.e_shnum; i++) {
    if (!read_at(file, header.e_shoff + i * sizeof *dynamic, dynamic, sizeof *dynamic)) break;
    if (dynamic->sh_type != SHT_DYNAMIC) continue;
    size_t linked = header.e_shoff + dynamic->sh_link * sizeof *strings;
    return read_at(file, linked, strings, sizeof *strings) &&
           is_within(file.size, strings->sh_offset, strings->sh_size);
  }
  return false;
}

bool kiln__replace_needed(char *image, size_t size, const char *from, const char *to) {
  kiln__bytes file = {image, size};
  size_t from_size = strlen(from) + 1;
  size_t to_size = strlen(to) + 1;
  ElfW(Shdr) dynamic, strings;
  if (to_size > from_size || !find_sections(file, &dynamic, &strings)) return false;
  for (size_t at = 0; at < dynamic.sh_size; at += sizeof(ElfW(Dyn))) {
    ElfW(Dyn) entry;
    if (!read_at(file, dynamic.sh_offset + at, &entry, sizeof entry)) break;
    if (entry.d_tag != DT_NEEDED || !is_within(strings.sh_size, entry.d_un.d_val, from_size))
      continue;
    char *name = image + strings.sh_offset + entry.d_un.d_val;
    if (memcmp(name, from, from_size) != 0) continue;
    /* The end of the old name is left alone, because linkers let other names share it. */
    memcpy(name, to, to_size);
    return true;
  }
  return false;
}

/* Reads a program's first bytes, as the kernel does in execve. */
#include "tracer/interpreter.h"

#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

enum { SHEBANG_MAX = 256 };
enum { SEGMENTS_MAX = 65536 / sizeof(Elf64_Phdr) }; /* The kernel runs no program with more. */

static void read_shebang(const char *line, kiln__path interpreter) {
  const char *name = line + strspn(line, " \t");
  kiln__format(interpreter, "%.*s", (int)strcspn(name, " \t\n"), name);
}

static void read_elf_interpreter(int fd, const Elf64_Ehdr *header, kiln__path interpreter) {
  Elf64_Phdr segments[SEGMENTS_MAX];
  size_t count = header->e_phnum < SEGMENTS_MAX ? header->e_phnum : SEGMENTS_MAX;
  ssize_t total = (ssize_t)(count * sizeof *segments);
  if (pread(fd, segments, (size_t)total, (off_t)header->e_phoff) != total) return;
  for (size_t i = 0; i < count; i++) {
    Elf64_Phdr segment = segments[i];
    if (segment.p_type != PT_INTERP || segment.p_filesz >= PATH_MAX) continue;
    ssize_t size = pread(fd, interpreter, segment.p_filesz, (off_t)segment.p_offset);
    interpreter[size < 0 ? 0 : size] = '\0';
    return;
  }
}

static kiln__program_kind read_program(int fd, kiln__path interpreter) {
  union {
    char text[SHEBANG_MAX + 1];
    Elf64_Ehdr header;
  } start = {.text = {0}};
  if (pread(fd, start.text, SHEBANG_MAX, 0) < 0) return KILN__BINARY;
  if (kiln__starts(start.text, "#!")) {
    read_shebang(start.text + 2, interpreter);
    return KILN__SCRIPT;
  }
  if (!kiln__starts(start.text, ELFMAG)) return KILN__BINARY;
  if (start.header.e_ident[EI_CLASS] != ELFCLASS64) return KILN__FOREIGN_BINARY;
  read_elf_interpreter(fd, &start.header, interpreter);
  return KILN__BINARY;
}

kiln__program_kind kiln__read_interpreter(const char *program, kiln__path interpreter) {
  interpreter[0] = '\0';
  int fd = open(program, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return KILN__BINARY;
  kiln__program_kind kind = read_program(fd, interpreter);
  close(fd);
  return kind;
}

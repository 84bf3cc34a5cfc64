/* Reads a loaded library's relocations, and compares the address that each received with the
 * definition that the library was linked against. */
#include "loader/shadowed.h"

#include <dlfcn.h>

#if defined(__x86_64__)
enum { CALL = R_X86_64_JUMP_SLOT, ADDRESS = R_X86_64_GLOB_DAT };
enum { THREAD_LOCAL = R_X86_64_DTPMOD64 };
#else
enum { CALL = R_AARCH64_JUMP_SLOT, ADDRESS = R_AARCH64_GLOB_DAT };
enum { THREAD_LOCAL = R_AARCH64_TLS_DTPMOD };
#endif

/* Matches operator new and operator delete. A host replaces them on purpose, and memory must return
 * to the allocator that it came from. */
static bool is_allocator(const char *name) {
  return kiln__starts(name, "_Zn") || kiln__starts(name, "_Zd");
}

/* Whether `intended` is another maths or C library, such as Intel's, and `bound` is the process's
 * usual one. Such a library duplicates the system's functions on purpose. */
static bool replaces_system_library(const kiln__library *library, const struct link_map *intended,
                                    const struct link_map *bound) {
  static const char *const TYPICAL_FUNCTIONS[] = {"atan2", "malloc", "memcpy"};
  for (size_t i = 0; i < KILN__COUNT(TYPICAL_FUNCTIONS); i++)
    if (kiln__definer_of(dlsym(library->handle, TYPICAL_FUNCTIONS[i])) == intended &&
        kiln__definer_of(dlsym(RTLD_DEFAULT, TYPICAL_FUNCTIONS[i])) == bound)
      return true;
  return false;
}

static bool is_shadowed(const kiln__library *library, const ElfW(Rela) * relocation,
                        kiln__path description) {
  const ElfW(Sym) *symbols = kiln__dynamic_address(library->map, DT_SYMTAB);
  const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(relocation->r_info)];
  const char *name = (const char *)kiln__dynamic_address(library->map, DT_STRTAB) + symbol->st_name;
  unsigned type = ELF64_R_TYPE(relocation->r_info);
  if ((type != CALL && type != ADDRESS) || symbol->st_shndx != SHN_UNDEF || is_allocator(name))
    return false;
  void **slot = (void **)(library->map->l_addr + relocation->r_offset); // NOLINT(*-int-to-ptr)
  struct link_map *intended = kiln__definer_of(dlsym(library->handle, name));
  struct link_map *bound = kiln__definer_of(*slot);
  if (!intended || !bound || intended == bound || kiln__is_system(intended->l_name)) return false;
  /* A program holds the only copy of any library data that it uses (a copy relocation). */
  if (type == ADDRESS && !bound->l_name[0]) return false;
  if (replaces_system_library(library, intended, bound)) return false;
  kiln__format(description, "'%.500s' in %.1500s is hidden by one in %.1500s", name,
               intended->l_name, bound->l_name[0] ? bound->l_name : "the host program");
  return true;
}

static bool is_bound_elsewhere(const kiln__library *library, const ElfW(Rela) * relocation) {
  void **slot = (void **)(library->map->l_addr + relocation->r_offset); // NOLINT(*-int-to-ptr)
  unsigned type = ELF64_R_TYPE(relocation->r_info);
  size_t module;
  if (type == ADDRESS) return kiln__definer_of(*slot) != library->map;
  return type == THREAD_LOCAL && dlinfo(library->handle, RTLD_DI_TLS_MODID, &module) == 0 &&
         module != (uintptr_t)*slot;
}

/* A library has this static only if it holds a copy of the C++ runtime. The system's runtime would
 * adopt the statics of that copy even if it were loaded later, as it is to catch exceptions. */
static const char RUNTIME_STATIC[] =
    "_ZNSt7num_putIcSt19ostreambuf_iteratorIcSt11char_traitsIcEEE2idE";

static bool is_shared(const kiln__library *library, const ElfW(Rela) * relocation,
                      kiln__path description) {
  const ElfW(Sym) *symbols = kiln__dynamic_address(library->map, DT_SYMTAB);
  const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(relocation->r_info)];
  if (ELF64_ST_BIND(symbol->st_info) != STB_GNU_UNIQUE) return false;
  const char *name = (const char *)kiln__dynamic_address(library->map, DT_STRTAB) + symbol->st_name;
  if (!is_bound_elsewhere(library, relocation) && strcmp(name, RUNTIME_STATIC) != 0) return false;
  kiln__format(description, "its static '%.500s' would be shared with another library", name);
  return true;
}

typedef bool test(const kiln__library *library, const ElfW(Rela) * relocation,
                  kiln__path description);

/* `table` and `size` are the dynamic tags of a relocation table and of its size. */
static bool any_relocation(test *is_wrong, const kiln__library *library, int table, int size,
                           kiln__path description) {
  const ElfW(Rela) *relocations = kiln__dynamic_address(library->map, table);
  size_t count = relocations ? kiln__dynamic_value(library->map, size) / sizeof *relocations : 0;
  for (size_t i = 0; i < count; i++)
    if (is_wrong(library, &relocations[i], description)) return true;
  return false;
}

bool kiln__find_shadowed(const kiln__library *library, kiln__path description) {
  return any_relocation(is_shadowed, library, DT_JMPREL, DT_PLTRELSZ, description) ||
         any_relocation(is_shadowed, library, DT_RELA, DT_RELASZ, description);
}

bool kiln__find_shared_static(const kiln__library *library, kiln__path description) {
  return (kiln__dynamic_value(library->map, DT_FLAGS) & DF_SYMBOLIC) &&
         any_relocation(is_shared, library, DT_RELA, DT_RELASZ, description);
}

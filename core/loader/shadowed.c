#include "loader/shadowed.h"

#include <dlfcn.h>

#if defined(__x86_64__)
enum { CALL = R_X86_64_JUMP_SLOT, ADDRESS = R_X86_64_GLOB_DAT };
enum { THREAD_LOCAL = R_X86_64_DTPMOD64 };
#else
enum { CALL = R_AARCH64_JUMP_SLOT, ADDRESS = R_AARCH64_GLOB_DAT };
enum { THREAD_LOCAL = R_AARCH64_TLS_DTPMOD };
#endif

/* A host replaces these on purpose, and memory must go back to the allocator that it came from. */
static bool is_allocator(const char *name) {
  return kiln__starts(name, "_Zn") || kiln__starts(name, "_Zd");
}

/* Another maths or C library, such as Intel's, has the system's functions on purpose. */
static bool stands_in_for(const kiln__library *library, const struct link_map *meant,
                          const struct link_map *bound) {
  static const char *const LANDMARKS[] = {"atan2", "malloc", "memcpy"};
  for (size_t i = 0; i < KILN__COUNT(LANDMARKS); i++)
    if (kiln__definer_of(dlsym(library->handle, LANDMARKS[i])) == meant &&
        kiln__definer_of(dlsym(RTLD_DEFAULT, LANDMARKS[i])) == bound)
      return true;
  return false;
}

/* A program holds the one copy of a library's data that it uses, so its data shadows nothing. */
static bool is_shadowed(const kiln__library *library, const ElfW(Rela) * use,
                        kiln__path description) {
  const ElfW(Sym) *symbols = kiln__dynamic_address(library->map, DT_SYMTAB);
  const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(use->r_info)];
  const char *name = (const char *)kiln__dynamic_address(library->map, DT_STRTAB) + symbol->st_name;
  unsigned type = ELF64_R_TYPE(use->r_info);
  if ((type != CALL && type != ADDRESS) || symbol->st_shndx != SHN_UNDEF || is_allocator(name))
    return false;
  void **slot = (void **)(library->map->l_addr + use->r_offset); // NOLINT(*-int-to-ptr)
  struct link_map *meant = kiln__definer_of(dlsym(library->handle, name));
  struct link_map *bound = kiln__definer_of(*slot);
  if (!meant || !bound || meant == bound || kiln__is_system(meant->l_name)) return false;
  if ((type == ADDRESS && !bound->l_name[0]) || stands_in_for(library, meant, bound)) return false;
  kiln__format(description, "'%.500s' in %.1500s is hidden by one in %.1500s", name, meant->l_name,
               bound->l_name[0] ? bound->l_name : "the host program");
  return true;
}

static bool is_bound_elsewhere(const kiln__library *library, const ElfW(Rela) * use) {
  void **slot = (void **)(library->map->l_addr + use->r_offset); // NOLINT(*-int-to-ptr)
  unsigned type = ELF64_R_TYPE(use->r_info);
  size_t module;
  if (type == ADDRESS) return kiln__definer_of(*slot) != library->map;
  return type == THREAD_LOCAL && dlinfo(library->handle, RTLD_DI_TLS_MODID, &module) == 0 &&
         module != (uintptr_t)*slot;
}

static bool is_shared(const kiln__library *library, const ElfW(Rela) * use,
                      kiln__path description) {
  const ElfW(Sym) *symbols = kiln__dynamic_address(library->map, DT_SYMTAB);
  const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(use->r_info)];
  if (ELF64_ST_BIND(symbol->st_info) != STB_GNU_UNIQUE || !is_bound_elsewhere(library, use))
    return false;
  const char *names = kiln__dynamic_address(library->map, DT_STRTAB);
  kiln__format(description, "its static '%.500s' would be shared with another library",
               names + symbol->st_name);
  return true;
}

typedef bool test(const kiln__library *library, const ElfW(Rela) * use, kiln__path description);

static bool any_use(test *is_wrong, const kiln__library *library, int table, int size,
                    kiln__path description) {
  const ElfW(Rela) *uses = kiln__dynamic_address(library->map, table);
  size_t count = uses ? kiln__dynamic_value(library->map, size) / sizeof *uses : 0;
  for (size_t i = 0; i < count; i++)
    if (is_wrong(library, &uses[i], description)) return true;
  return false;
}

bool kiln__find_shadowed(const kiln__library *library, kiln__path description) {
  return any_use(is_shadowed, library, DT_JMPREL, DT_PLTRELSZ, description) ||
         any_use(is_shadowed, library, DT_RELA, DT_RELASZ, description);
}

bool kiln__find_shared_static(const kiln__library *library, kiln__path description) {
  return (kiln__dynamic_value(library->map, DT_FLAGS) & DF_SYMBOLIC) &&
         any_use(is_shared, library, DT_RELA, DT_RELASZ, description);
}

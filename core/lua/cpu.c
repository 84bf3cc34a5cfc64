/* Reads the bits in which the processor reports its instruction set extensions: CPUID and XCR0 on
 * x86-64, and the auxiliary vector on AArch64. lua/kiln/base/cpu/extensions.lua interprets them. */
#include "lua/bind.h"

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

/* The words of a leaf, in CPUID's order. */
enum { EAX, EBX, ECX, EDX, WORDS };

#ifdef __x86_64__
/* The words stay zero for a leaf that the processor lacks. */
static void read_leaf(unsigned leaf, unsigned subleaf, unsigned words[WORDS]) {
  __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
}

/* Returns XCR0, which says what registers the operating system saves. XGETBV is an illegal
 * instruction until the system has enabled it. */
static unsigned read_saved_state(void) {
  unsigned words[WORDS] = {0};
  unsigned low = 0, high = 0;
  read_leaf(1, 0, words);
  if (words[ECX] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#else
/* Here a leaf is an entry of the auxiliary vector, such as AT_HWCAP, and has one word. */
static void read_leaf(unsigned leaf, unsigned subleaf, unsigned words[WORDS]) {
  (void)subleaf;
  words[EAX] = (unsigned)getauxval(leaf);
}

static unsigned read_saved_state(void) {
  return 0;
}
#endif

static int cpu_leaf(lua_State *L) {
  unsigned words[WORDS] = {0};
  read_leaf((unsigned)luaL_checknumber(L, 1), (unsigned)luaL_checknumber(L, 2), words);
  for (int i = 0; i < WORDS; i++) lua_pushnumber(L, words[i]);
  return WORDS;
}

static int cpu_state(lua_State *L) {
  lua_pushnumber(L, read_saved_state());
  return 1;
}

void kiln__bind_cpu(lua_State *L) {
  static const luaL_Reg FUNCTIONS[] = {
      {"cpu_leaf", cpu_leaf}, {"cpu_state", cpu_state}, {NULL, NULL}};
  luaL_setfuncs(L, FUNCTIONS, 0);
}

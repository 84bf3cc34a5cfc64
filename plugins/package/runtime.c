/* The code of the package @PACKAGE@, made by kiln. Its tables are at the end. */
#undef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L

#include "package.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#define MAGIC "kiln constants 1"
enum { MAGIC_SIZE = sizeof MAGIC - 1, SEAL_SIZE = 32, TRAILER_SIZE = MAGIC_SIZE + SEAL_SIZE };
enum { BESIDE, MAPPED, BLOBS };

typedef struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, state;
} feature;

typedef struct {
  const char *kernel;
  const feature *features;
} demand;

/* Constants that are mapped from one file. There are none if there is no seal. */
typedef struct {
  const char *seal;
  size_t size;
  char *segment; /* where the dynamic loader maps them, if they are in the library */
  char *start;   /* while the package is open */
} blob;

typedef struct {
  kiln_package_constant *constant;
  int blob;
  size_t offset;
} placement;

static struct tables {
  kiln_package contents;
  const demand *demands;       /* Until one has no kernel. */
  const placement *placements; /* Until one has no constant. */
  blob blobs[BLOBS];
} tables;

static char message[PATH_MAX + 256];

__attribute__((format(printf, 1, 2))) static const char *say(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return message;
}

#ifdef __x86_64__
static bool system_saves(unsigned state) {
  unsigned words[4] = {0}, saved = 0, high = 0;
  __get_cpuid(1, &words[0], &words[1], &words[2], &words[3]);
  if (words[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  return (saved & state) == state;
}

static bool cpu_has(const feature *wanted) {
  unsigned words[4] = {0};
  __get_cpuid_count(wanted->leaf, wanted->subleaf, &words[0], &words[1], &words[2], &words[3]);
  return (words[wanted->word] >> wanted->bit & 1) && system_saves(wanted->state);
}
#else
static bool cpu_has(const feature *wanted) {
  return getauxval(wanted->leaf) >> wanted->bit & 1;
}
#endif

/* Many kernels need the same, and asking is slow in a virtual machine. */
static bool same_features(const feature *a, const feature *b) {
  while (a->name && b->name && strcmp(a->name, b->name) == 0) a++, b++;
  return !a->name && !b->name;
}

static const char *check_cpu(void) {
  for (const demand *each = tables.demands; each->kernel; each++) {
    if (each > tables.demands && same_features(each->features, each[-1].features)) continue;
    for (const feature *wanted = each->features; wanted->name; wanted++)
      if (!cpu_has(wanted))
        return say("the kernel '%s' needs %s, which this CPU lacks", each->kernel, wanted->name);
  }
  return NULL;
}

/* The file that this code is in. dladdr's name for it may be relative to a folder long left. */
static bool find_own_file(char path[PATH_MAX]) {
  FILE *maps = fopen("/proc/self/maps", "re");
  char line[PATH_MAX + 128];
  bool found = false;
  while (maps && !found && fgets(line, sizeof line, maps)) {
    char *rest, *name = strchr(line, '/');
    uintptr_t from = strtoumax(line, &rest, 16), own = (uintptr_t)tables.contents.name;
    found = name && *rest == '-' && from <= own && own < strtoumax(rest + 1, NULL, 16);
    if (found) snprintf(path, PATH_MAX, "%.*s", (int)strcspn(name, "\n"), name);
  }
  if (maps) fclose(maps);
  return found;
}

/* The trailer says whether a blob is whole, and is this library's. */
static const char *check_trailer(const blob *wanted, int fd, const char *path) {
  char trailer[TRAILER_SIZE];
  if (read(fd, trailer, TRAILER_SIZE) != TRAILER_SIZE || memcmp(trailer, MAGIC, MAGIC_SIZE) != 0)
    return say("%s does not end with constants: it has been cut short", path);
  if (memcmp(trailer + MAGIC_SIZE, wanted->seal, SEAL_SIZE) != 0)
    return say("%s has the constants of another build", path);
  return NULL;
}

static const char *map_open_file(blob *wanted, int fd, const char *path) {
  off_t end = lseek(fd, -TRAILER_SIZE, SEEK_END);
  const char *failure = check_trailer(wanted, fd, path);
  if (failure) return failure;
  if (end != (off_t)wanted->size) return say("%s is not the size that it was built with", path);
  void *memory = mmap(NULL, wanted->size + TRAILER_SIZE, PROT_READ, MAP_PRIVATE, fd, 0);
  if (memory == MAP_FAILED) return say("cannot map %s: %s", path, strerror(errno));
  wanted->start = memory;
  return NULL;
}

static const char *map_file(blob *wanted, const char *folder) {
  char own[PATH_MAX], path[2 * PATH_MAX];
  if (!folder && !find_own_file(own))
    return say("cannot find the library of %s in /proc/self/maps", tables.contents.name);
  int length = (int)(folder ? strlen(folder) : (size_t)(strrchr(own, '/') - own));
  snprintf(path, sizeof path, "%.*s/%s.constants", length, folder ? folder : own,
           tables.contents.name);
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return say("cannot open %s: %s", path, strerror(errno));
  const char *failure = map_open_file(wanted, fd, path);
  close(fd);
  return failure;
}

/* To touch a page that was cut from the library would raise SIGBUS. So the kernel copies the
 * trailer through a pipe, which stays empty in that case. */
static const char *open_segment(blob *wanted) {
  int ends[2];
  if (pipe(ends) != 0) return say("cannot make a pipe: %s", strerror(errno));
  (void)!write(ends[1], wanted->segment + wanted->size, TRAILER_SIZE);
  close(ends[1]);
  const char *failure = check_trailer(wanted, ends[0], "lib@PACKAGE@.so");
  close(ends[0]);
  if (!failure) wanted->start = wanted->segment;
  return failure;
}

static const char *open_blob(blob *wanted, const char *folder) {
  if (!wanted->seal || wanted->start) return NULL;
  return wanted->segment ? open_segment(wanted) : map_file(wanted, folder);
}

static void point_at_blobs(void) {
  for (const placement *each = tables.placements; each->constant; each++) {
    const char *start = tables.blobs[each->blob].start;
    each->constant->data = start ? start + each->offset : NULL;
  }
}

const char *PACKAGE_open(const char *folder) {
  const char *failure = check_cpu();
  for (blob *each = tables.blobs; each < tables.blobs + BLOBS && !failure; each++)
    failure = open_blob(each, folder);
  if (failure) PACKAGE_close();
  point_at_blobs();
  return failure;
}

void PACKAGE_close(void) {
  for (blob *each = tables.blobs; each < tables.blobs + BLOBS; each++) {
    if (each->start && !each->segment) munmap(each->start, each->size + TRAILER_SIZE);
    each->start = NULL;
  }
  point_at_blobs();
}

/* Constants and notes are sorted by name, with which each begins. */
static int by_name(const void *name, const void *item) {
  return strcmp(name, *(const char *const *)item);
}

const kiln_package_constant *PACKAGE_constant(const char *name) {
  const kiln_package *all = &tables.contents;
  return bsearch(name, all->constants, all->constant_count, sizeof *all->constants, by_name);
}

const char *PACKAGE_metadata(const char *name) {
  const kiln_package *all = &tables.contents;
  const kiln_package_note *note =
      bsearch(name, all->metadata, all->metadata_count, sizeof *all->metadata, by_name);
  return note ? note->value : NULL;
}

static bool begins(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_tegra(long version) {
  return version == 53 || version == 62 || version == 72 || version == 87 || version == 101;
}

/* Code runs on later devices of its major version, Tegra's apart, and PTX on all later ones. An "f"
 * keeps either to its major version, and an "a" to its own. Code is best, and then the latest. */
static long nvidia_fit(const char *arch, long device) {
  char *suffix;
  bool is_code = begins(arch, "sm_");
  long version = strtol(strchr(arch, '_') + 1, &suffix, 10);
  bool is_exact = *suffix == 'a' || (is_code && (is_tegra(version) || is_tegra(device)));
  if (version > device || (is_exact && version != device)) return 0;
  if ((is_code || *suffix) && version / 10 != device / 10) return 0;
  return (is_code ? 100000 : 0) + version * 3 + (*suffix == 'a' ? 2 : *suffix == 'f');
}

/* The processor must be the same, and each feature that the code names. The most exact is best. */
static long amd_fit(const char *arch, const char *device) {
  size_t length = strcspn(arch, ":");
  long fit = 1;
  if (length != strcspn(device, ":") || strncmp(arch, device, length) != 0) return 0;
  for (const char *at = strchr(arch, ':'); at; at = strchr(at + 1, ':'), fit++) {
    char setting[32];
    snprintf(setting, sizeof setting, "%.*s", (int)strcspn(at + 1, ":") + 1, at);
    if (!strstr(device, setting)) return 0;
  }
  return fit;
}

/* Zero if the device cannot run it. */
static long fit_of(const char *arch, const char *device) {
  if (begins(arch, "gfx")) return amd_fit(arch, device);
  return begins(device, "sm_") ? nvidia_fit(arch, strtol(device + 3, NULL, 10)) : 0;
}

const kiln_package_image *PACKAGE_image(const char *kernel, const char *function,
                                        const char *device) {
  const kiln_package_image *best = NULL;
  long best_fit = 0;
  for (size_t i = 0; i < tables.contents.image_count; i++) {
    const kiln_package_image *image = &tables.contents.images[i];
    if (strcmp(image->kernel, kernel) != 0) continue;
    long fit = function && strcmp(image->function, function) != 0 ? 0 : fit_of(image->arch, device);
    if (fit > best_fit) best = image, best_fit = fit;
  }
  return best;
}

const kiln_package *PACKAGE_contents(void) {
  return &tables.contents;
}

/* kiln-cc runs a command through the cache. A build starts it for every command, so this program is
 * small and has no Lua. It finds the command, and serves a hit if Lua has left the prefixes of its
 * keys (cc/prefixes.h). Everything else it hands to kiln-cc-lua (lua_main.c). */
#include "base/procfs.h"
#include "cc/prefixes.h"
#include "cc/proxy.h"
#include "cc/restore.h"
#include "cli/cc/bare.h"
#include "cli/cc/tree.h"
#include "deps/programs.h"
#include "kiln.h"
#include "store/counters.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { USAGE_STATUS = 2, NOT_FOUND_STATUS = 127 };

static const char NAME[] = "kiln-cc";
static const char USAGE[] =
    "usage: kiln-cc [--explain] COMPILER ARGUMENT...\n\n"
    "Runs a command, or restores its result from kiln's cache. A link to\n"
    "kiln-cc that is named after a compiler runs that compiler. See\n"
    "`kiln cache stats` for what was cached, and `kiln explain` for why not.\n"
    "With --explain, it says whether the command would hit, and runs nothing.\n";

static char **command;

/* Returns the first program of this name on PATH that is no kiln-cc. A compiler finds its passes
 * from its own path, so it is run by that path and not by its name. */
static char *find_real_compiler(const char *name) {
  static kiln__path path;
  kiln__path folder, real;
  struct stat info;
  const char *search_path = getenv("PATH") ? getenv("PATH") : "";
  while (kiln__next_folder(&search_path, folder)) {
    kiln__join(path, folder[0] ? folder : ".", name);
    bool is_program = stat(path, &info) == 0 && S_ISREG(info.st_mode) && access(path, X_OK) == 0;
    if (is_program && realpath(path, real) && !kiln__equal(basename(real), NAME) &&
        !kiln__is_this_program(&info))
      return path;
  }
  fprintf(stderr, "%s: PATH has no %s other than a link to %s\n", NAME, name, NAME);
  exit(NOT_FOUND_STATUS);
}

static char **find_command(char **argv) {
  if (argv[0] && !kiln__equal(basename(argv[0]), NAME)) {
    argv[0] = find_real_compiler(basename(argv[0]));
    return argv;
  }
  const char *first = argv[0] && argv[1] ? argv[1] : "-";
  /* This option stays as the first word, so that nothing can hit or be run, and Lua takes it. */
  if (first[0] != '-' || (kiln__equal(first, "--explain") && argv[2])) return argv + 1;
  bool asks_for_help = kiln__equal(first, "--help") || kiln__equal(first, "-h");
  if (kiln__equal(first, "--version")) exit(printf("%s %s\n", NAME, KILN_VERSION) < 0);
  fputs(USAGE, asks_for_help ? stdout : stderr);
  exit(asks_for_help ? EXIT_SUCCESS : USAGE_STATUS);
}

/* An outer kiln or kiln-cc is tracing this process, and will cache the result of the whole. */
static bool is_nested(void) {
  const char *depth = getenv("KILN_DEPTH");
  return depth && strtol(depth, NULL, 10) > 0;
}

/* The next file to be opened would take the place of a closed stream. */
static bool has_all_streams(void) {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
    if (fcntl(fd, F_GETFD) < 0) return false;
  return true;
}

static _Noreturn void hand_to_lua(int signal) {
  kiln__path tree, program;
  kiln__buffer argv = {0};
  (void)signal;
  kiln__restore_signal_mask();
  kiln__append(&argv, (const char *[]){NAME, tree}, 2 * sizeof(char *));
  for (char **word = command; *word; word++) kiln__append(&argv, word, sizeof *word);
  kiln__append(&argv, &(char *){NULL}, sizeof(char *));
  if (kiln__find_tree(tree) && !argv.failed)
    execv(kiln__join(program, tree, "libexec/kiln/kiln-cc-lua"), (char **)argv.at);
  fprintf(stderr, "%s: cannot start the rest of kiln's installation\n", NAME);
  kiln__run_bare(command);
}

/* Only Lua reads the settings. If this is the wrong folder, Lua has left no prefixes in it. */
static const char *guess_cache_folder(kiln__path folder) {
  if (getenv("KILN_CACHE_DIR")) return getenv("KILN_CACHE_DIR");
  if (getenv("XDG_CACHE_HOME")) return kiln__join(folder, getenv("XDG_CACHE_HOME"), "kiln");
  return getenv("HOME") ? kiln__join(folder, getenv("HOME"), ".cache/kiln") : "";
}

/* lua/kiln/store/counters.lua gives the counters' order. */
static void count_hit(const kiln__store *store, double seconds) {
  kiln__counter_row row = {0};
  kiln__count(store, &row, "totals", &(kiln__counts){.values = {1, 0, 0, seconds}});
}

/* Ends this process if the command is a hit. */
static void serve(kiln__store *store, const char *folder) {
  static kiln__snapshot snapshot;
  static kiln__buffer prefixes_room, record_room;
  snapshot.store = store;
  kiln__recall_prefixes(store, folder, &prefixes_room);
  for (kiln__reader prefixes = kiln__read(kiln__view(&prefixes_room)); kiln__more(&prefixes);) {
    kiln__entry entry;
    kiln__digest key = kiln__command_key(kiln__take_digest(&prefixes), command, folder);
    kiln__bytes record = kiln__find_effects(&snapshot, key, getenv("PATH"), &record_room);
    int status = kiln__entry_read(record, &entry) ? kiln__restore(store, &entry, folder) : -1;
    if (status < 0) continue;
    count_hit(store, entry.seconds);
    kiln__liveness_leave(&store->liveness);
    kiln__end_as(status);
  }
}

int main(int argc, char **argv) {
  static kiln__store store;
  kiln__path folder, cache;
  (void)argc;
  command = find_command(argv);
  if (!has_all_streams() || is_nested()) kiln__run_bare(command);
  kiln__on_crash(hand_to_lua);
  if (getcwd(folder, sizeof folder) && kiln__store_reopen(&store, guess_cache_folder(cache))) {
    serve(&store, folder);
    kiln__store_close(&store);
  }
  hand_to_lua(0);
}

/* The floor for a compiler launcher: `replay COMPILER ARGUMENT...` checks no input. The first time
 * that it sees a command, it runs it and keeps the files that -o and -MF name in $REPLAY_DIR. After
 * that it only copies them back. */
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static bool copy(const char *from, const char *to) {
  struct stat status;
  int in = open(from, O_RDONLY);
  if (in < 0 || fstat(in, &status)) return false;
  int out = open(to, O_WRONLY | O_CREAT | O_TRUNC, status.st_mode);
  return out >= 0 && sendfile(out, in, NULL, (size_t)status.st_size) == status.st_size;
}

/* Copies a command's outputs into the folder or out of it. Returns whether there are any, and all
 * were copied. */
static bool copy_outputs(char **command, const char *folder, bool is_saving) {
  unsigned long hash = 0;
  bool has_outputs = false;
  for (char **word = command; *word; word++)
    for (const char *letter = *word; *letter; letter++) hash = hash * 31 + (unsigned char)*letter;
  for (char **word = command; word[0] && word[1]; word++) {
    char kept[PATH_MAX];
    if (strcmp(*word, "-o") != 0 && strcmp(*word, "-MF") != 0) continue;
    snprintf(kept, sizeof kept, "%s/%lx%s", folder, hash, *word);
    if (!(is_saving ? copy(word[1], kept) : copy(kept, word[1]))) return false;
    has_outputs = true;
  }
  return has_outputs;
}

int main(int argc, char **argv) {
  const char *folder = getenv("REPLAY_DIR");
  int status;
  if (argc < 2) return EXIT_FAILURE;
  if (folder && copy_outputs(argv + 1, folder, false)) return EXIT_SUCCESS;
  if (!folder || fork() == 0) {
    execvp(argv[1], argv + 1);
    return EXIT_FAILURE;
  }
  if (wait(&status) < 0 || status != 0) return EXIT_FAILURE;
  copy_outputs(argv + 1, folder, true);
  return EXIT_SUCCESS;
}

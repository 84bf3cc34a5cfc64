// A C++ host that loads and unloads libkiln, by the relative path that it is given.
#include <kiln.h>

#include <cstdio>
#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <string>
#include <unistd.h>

#define FUNCTION(name) reinterpret_cast<decltype(&(name))>(dlsym(library, #name))

namespace {

int run(void *library) {
  kiln_engine *engine = FUNCTION(kiln_open)(nullptr, nullptr);
  kiln_request *request = FUNCTION(kiln_request_new)("c");
  FUNCTION(kiln_request_set)(request, "source", "int value(void) { return 7; }");
  void *value = FUNCTION(kiln_symbol)(FUNCTION(kiln_submit)(engine, request), "value", nullptr);
  int result = value ? reinterpret_cast<int (*)()>(value)() : 0;
  FUNCTION(kiln_close)(engine);
  return result;
}

bool is_any_mapped() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);)
    for (const char *name : {"libkiln", "interpreter.so", "libluajit", "kernel.so"})
      if (line.find(name) != std::string::npos) return true;
  return false;
}

long count(const char *folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

} // namespace

int main(int, char **argv) { // NOLINT(bugprone-exception-escape)
  const std::filesystem::path home = std::filesystem::current_path();
  const long descriptors = count("/proc/self/fd");
  for (int round = 0; round < 3; round++) {
    void *library = dlopen(argv[1], RTLD_NOW);
    std::filesystem::current_path("/");
    std::printf("%d ", library ? run(library) : -1);
    std::filesystem::current_path(home);
    if (library) dlclose(library);
  }
  if (fork() == 0) _exit(0); // Its fork handlers have gone with it.
  std::printf("%d %ld\n", static_cast<int>(is_any_mapped()), count("/proc/self/fd") - descriptors);
}

// The main of every C++ generator, which it loads as a library. So it is linked once.
//
//   generate describe TARGET          as `describe` in halide_worker.py
//   generate LIBRARY NAME ARGUMENT... runs a generator; with no NAME, the library's only one
//   generate "" "" ARGUMENT...        Halide's own command line, to make a runtime
#if __has_include("Halide.h") // The linter may have no Halide.
#include "Halide.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <fstream>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

using Words = std::vector<std::string>;

constexpr int FRAMES_MAX = 256;
constexpr const char *PLACES = "places.txt";

std::vector<char *> as_argv(Words &words) {
  std::vector<char *> argv;
  for (std::string &word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  return argv;
}

[[noreturn]] void refuse(const std::string &message) {
  std::cerr << message << std::endl;
  _exit(1);
}

// Where in a library each call on the stack was made, innermost first.
Words calls_from(const std::string &library) {
  void *frames[FRAMES_MAX];
  Words offsets;
  for (int i = 0, count = backtrace(frames, FRAMES_MAX); i < count; i++) {
    Dl_info info;
    if (!dladdr(frames[i], &info) || library != info.dli_fname) continue;
    std::ostringstream offset;
    offset << std::hex << static_cast<char *>(frames[i]) - static_cast<char *>(info.dli_fbase) - 1;
    offsets.push_back(offset.str());
  }
  return offsets;
}

void write_places(const std::string &library, Words command) {
  if (command.empty()) return;
  command.insert(command.begin(), {"addr2line", "-e", library});
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, PLACES, O_WRONLY | O_CREAT, 0600);
  pid_t child;
  if (posix_spawnp(&child, "addr2line", &actions, nullptr, as_argv(command).data(), environ) == 0)
    waitpid(child, nullptr, 0);
  posix_spawn_file_actions_destroy(&actions);
}

// "file:line: " of the innermost call that the user wrote, if there is one.
std::string users_place(const std::string &library) {
  const std::string scratch = "/proc/self/cwd/";
  write_places(library, calls_from(library));
  std::ifstream places(PLACES);
  for (std::string place; std::getline(places, place);) {
    auto holds = [&](const char *text) { return place.find(text) != std::string::npos; };
    if (holds("Halide.h:") || holds("/include/c++/") || holds("??") || holds(":?")) continue;
    place = place.substr(0, place.find(" (discriminator"));
    return place.substr(place.rfind(scratch, 0) == 0 ? scratch.size() : 0) + ": ";
  }
  return "";
}

// Halide's own messages do not say where the mistake was made.
class Reporter : public Halide::CompileTimeErrorReporter {
  std::string library;

public:
  void blame(const char *generator) { library = generator; }
  void warning(const char *message) override { std::cerr << message; }
  [[noreturn]] void error(const char *message) override { refuse(users_place(library) + message); }
};

std::string choose_generator(const std::string &wanted) {
  Words names = Halide::Internal::GeneratorRegistry::enumerate();
  if (wanted.empty() && names.size() == 1) return names[0];
  if (names.empty()) refuse("the source has no HALIDE_REGISTER_GENERATOR");
  std::string listed;
  for (const std::string &name : names) {
    if (name == wanted) return name;
    listed += (listed.empty() ? "" : ", ") + name;
  }
  refuse("'generator' must be one of: " + listed);
}

#ifdef HALIDE_VERSION_MAJOR
constexpr const char *INTERFACE = "current";
int generate(int argc, char **argv) {
  return Halide::Internal::generate_filter_main(argc, argv);
}
#else
constexpr const char *INTERFACE = "14";
int generate(int argc, char **argv) {
  return Halide::Internal::generate_filter_main(argc, argv, std::cerr);
}
#endif

int describe(const char *target) {
  std::string resolved = Halide::Target(target).to_string();
  Dl_info halide;
  dladdr(dlsym(RTLD_DEFAULT, "_ZN6Halide15get_host_targetEv"), &halide);
  std::cout << resolved << '\n' << INTERFACE << '\n' << halide.dli_fname << '\n';
  return 0;
}

} // namespace

int main(int argc, char **argv) {
  static Reporter reporter;
  Halide::set_custom_compile_time_error_reporter(&reporter);
  if (argc < 3) refuse("too few arguments");
  if (std::string(argv[1]) == "describe") return describe(argv[2]);
  Words words(argv + 2, argv + argc);
  words[0] = argv[0];
  reporter.blame(argv[1]);
  if (*argv[1]) {
    if (!dlopen(argv[1], RTLD_NOW)) refuse(dlerror());
    words.insert(words.end(), {"-g", choose_generator(argv[2])});
  }
  return generate(static_cast<int>(words.size()), as_argv(words).data()) != 0;
}
#endif

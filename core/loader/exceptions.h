// What every caller of a kernel needs in order to catch its C++ exceptions. Lua's calls (catch.cpp)
// and Python's (python/native/frames.cpp) are built into separate libraries, so this is a header.
#pragma once

#include <cstdio>
#include <exception>

namespace kiln {

// Writes the text of the exception that is being handled to `what`. Call it from `catch (...)`.
//
// An exception that is not C++'s own is thrown on. It is a Lua error from a callback on its way
// back to Lua, or the unwinding of a thread that is ending.
[[gnu::cold, gnu::noinline]] inline void describe_exception(char *what, std::size_t size) {
  if (!std::current_exception()) throw;
  try {
    throw;
  } catch (const std::exception &exception) {
    std::snprintf(what, size, "%s", exception.what());
  } catch (const char *text) {
    std::snprintf(what, size, "%s", text);
  } catch (...) {
    std::snprintf(what, size, "not a std::exception");
  }
}

// Throws and catches one exception. A kernel may contain a private copy of the unwinder, whose
// exceptions pass through the shared unwinder's routines to be caught by kiln. Those routines abort
// unless the shared unwinder has run before.
inline bool warm_unwinder() {
  try {
    throw 0;
  } catch (int) {
    return true;
  }
}

} // namespace kiln

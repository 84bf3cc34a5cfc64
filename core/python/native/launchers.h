/* Launches a kernel from Python without Lua and without the engine's lock, if Lua has made such a
 * launch before.
 *
 * Only Lua checks arguments and chooses variants. A *launcher* is a cache of its answers: it maps
 * the traits of a launch (traits.h) to the route that Lua took (routes.h). A launch that has new
 * traits, or that is unusual in any way, goes to the Python method `_launch`, which has Lua make it
 * and returns the route if there is one. _calls.pyi describes the two types of launcher. */
#pragma once

#include <Python.h>
#include <stdbool.h>

/* Adds the types Launcher and JitLauncher to the module. */
bool kiln__add_launcher_types(PyObject *module);

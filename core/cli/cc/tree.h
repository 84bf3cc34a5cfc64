/* Finds the installed tree that holds kiln-cc-lua and its modules.
 *
 * The tree is usually the prefix that the program is in. But pip puts a copy of the program in a
 * prefix's bin, and the tree inside the Python package. A wheel can hold neither a link nor a path,
 * so the copy looks for the package wherever pip puts one under that prefix. */
#pragma once

#include "base/files.h"

/* Returns false if there is no tree. */
bool kiln__find_tree(kiln__path tree);

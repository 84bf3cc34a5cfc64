"""Prints the folder of this Python's halide package, if it has one, without importing it."""

import importlib.util

spec = importlib.util.find_spec("halide")
for folder in spec and spec.submodule_search_locations or []:
    print(folder)

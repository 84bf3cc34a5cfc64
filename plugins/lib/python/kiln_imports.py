"""Imports from the user's folders without listing them. Python lists each folder that it imports
from, and a listing makes every name in the folder a dependency, so a new log would cost a rebuild.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import itertools
import json
import os
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

ModuleSpec = importlib.machinery.ModuleSpec

# Each of these is a folder of `search`, with the names of the metadata that is in it.
_metadata: dict[str, list[str]] = {}

# Packages are installed in these folders, which are imported from as usual, bytecode and all.
_installed: list[str] = [os.path.dirname(os.__file__)]


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Ignores bytecode, which Python would trust after an edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _Neighbours:
    """Finds modules in a folder by trying each name that a module's file could have."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        stem = os.path.join(self.folder, name.rpartition(".")[2])
        extensions = [stem + suffix for suffix in importlib.machinery.EXTENSION_SUFFIXES]
        if os.path.isdir(stem):
            use_neighbours(stem)
        for path in (os.path.join(stem, "__init__.py"), *extensions, stem + ".py"):
            if os.path.isfile(path):
                loader = _SourceLoader(name, path) if path.endswith(".py") else None
                return importlib.util.spec_from_file_location(name, path, loader=loader)
        if not os.path.isdir(stem):
            return None
        namespace = ModuleSpec(name, None)
        namespace.submodule_search_locations = [stem]
        return namespace

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """Serves pkgutil, whose caller does depend on the folder's names."""
        import pkgutil

        list_modules = vars(pkgutil)["iter_importer_modules"]
        yield from list_modules(importlib.machinery.FileFinder(self.folder), prefix)


def use_neighbours(folder: str) -> None:
    """Has imports from a folder go through `_Neighbours`."""
    finders: dict[str, Any] = sys.path_importer_cache
    finders[folder] = _Neighbours(folder)


def is_installed(path: str) -> bool:
    """Says whether a path is part of Python itself, or of the packages that are installed."""
    inside = path + "/"
    return "-packages/" in inside or any(inside.startswith(each + "/") for each in _installed)


def _finder_for(folder: str) -> Any:
    """Is a hook in sys.path_hooks."""
    if is_installed(folder) or not os.path.isabs(folder) or not os.path.isdir(folder):
        raise ImportError
    return _Neighbours(folder)


def _use_known_metadata() -> None:
    """Stops importlib.metadata, which also lists each folder of sys.path, from listing those whose
    metadata is known."""
    from importlib import metadata

    finder: Any = importlib.machinery.PathFinder
    find_by_listing = finder.find_distributions
    make_context = metadata.DistributionFinder.Context

    def find_distributions(context: Any = None) -> Iterator[Any]:
        context = context or make_context()
        wanted = (context.name or "").lower().replace("-", "_").replace(".", "_")
        for folder in context.path:
            if folder not in _metadata:
                yield from find_by_listing(make_context(name=context.name, path=[folder]))
            for name in _metadata.get(folder, ()):
                project = name.rpartition(".")[0].partition("-")[0].lower().replace(".", "_")
                if wanted in ("", project):
                    yield metadata.PathDistribution(Path(folder, name))

    finder.find_distributions = staticmethod(find_distributions)


def _editable_projects() -> Iterator[str]:
    """Yields the folder of each project that is installed with `pip install -e`."""
    from importlib import metadata
    from urllib import parse

    for each in metadata.distributions(path=list(filter(is_installed, sys.path))):
        origin = json.loads(each.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield parse.unquote(parse.urlsplit(origin["url"]).path)


def search(folders: Sequence[tuple[str, list[str]]]) -> None:
    """Completes sys.path in a Python that was started with -S, and so has not yet seen the folders
    in any .pth file. From now on no import lists a folder of the user's.

    `folders` go first, as if they were in PYTHONPATH. Each comes with the names of its .dist-info
    and .egg-info entries.
    """
    for folder, names in folders:
        if any(name.endswith(".dist-info") for name in names):
            _installed.append(folder)
        elif not is_installed(folder):
            _metadata[folder] = names
    given = [folder for folder, _ in folders]
    sys.path[:] = given + [folder for folder in sys.path if folder not in given]
    sys.path_hooks.insert(0, _finder_for)
    before = set(sys.path)
    site.main()
    _use_known_metadata()
    # An editable project's metadata is with the installed packages.
    added = [folder for folder in sys.path if folder not in before and not is_installed(folder)]
    for project in _editable_projects() if added else ():
        assume_no_metadata(*(each for each in added if (each + "/").startswith(project + "/")))


def assume_no_metadata(*folders: str) -> None:
    """Hides any metadata in folders that are in sys.path only for the sake of their modules."""
    for folder in folders:
        if not is_installed(folder):
            _metadata.setdefault(folder, [])


def add_root(folder: str) -> None:
    """Lets imports find what is in a folder, before anything that is installed."""
    assume_no_metadata(folder)
    if not (is_installed(folder) and folder in sys.path):
        sys.path[:] = [folder, *(each for each in sys.path if each != folder)]


def add_neighbours(path: str) -> None:
    """Lets a file import the files beside it. Those of a package must not hide any other module."""
    folder = os.path.dirname(path)
    assume_no_metadata(folder)
    if folder not in sys.path:
        sys.path.append(folder)


def locate(path: str, depth: int, anonymous: str) -> tuple[str, str]:
    """Returns the folder from which Python would import a file, and the module's name there. That
    ends in `anonymous` if the file's own name would not do.

    `depth` is the most dots in any of the file's relative imports. A folder with no __init__.py is a
    package only if there is such an import, and the folder is within its reach or below one in
    sys.path.
    """
    folder, name = os.path.split(os.path.splitext(path)[0])
    parts = [] if name == "__init__" else [anonymous if "." in name else name]
    roots = [root for root in sys.path if depth and root and folder.startswith(root + "/")]
    nearest = max(roots, key=len, default=folder)
    for climbed in itertools.count():
        has_marker = os.path.isfile(os.path.join(folder, "__init__.py"))
        if not (has_marker or climbed < depth or len(folder) > len(nearest)):
            break
        above, package = os.path.split(folder)
        if not package.isidentifier():
            break
        folder = above
        parts.insert(0, package)
    return folder, ".".join(parts) or anonymous


class _Substitute:
    """Is the finder and the loader of one module, which a function fills in."""

    def __init__(self, name: str, path: str, fill: Callable[[ModuleType], None]) -> None:
        self.name = name
        self.path = path
        self.exec_module = fill

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=self.path)
        spec.has_location = True
        if os.path.basename(self.path) == "__init__.py":
            spec.submodule_search_locations = [os.path.dirname(self.path)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves Python to create the module."""


def import_as(name: str, path: str, fill: Callable[[ModuleType], None]) -> ModuleType:
    """Imports the module `name` after its packages, but calls `fill` in place of running its file,
    which is `path`. A package that imports the module itself gets that same module."""
    finder = _Substitute(name, path, fill)
    sys.meta_path.insert(0, finder)
    try:
        return importlib.import_module(name)
    finally:
        sys.meta_path.remove(finder)

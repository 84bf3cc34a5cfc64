"""Installs the hooks that KILN_HOOKS names, in a program that does not call kiln itself.

If that variable is set, kiln_hooks.pth imports this module as Python starts. Each hook is installed
only when the program imports its subject. This module lies outside the package, so that a process
which imports no subject does not load kiln either.
"""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# This maps the name of each hook to the module after whose import it is installed.
_SUBJECTS = {"triton": "triton", "torch": "torch"}


class _Finder:
    """Finds one module as the other finders would, and calls a function once that has run."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name = name
        self.action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:
                loader: Any = _Loader(spec.loader, self)
                spec.loader = loader
                return spec
        return None

    def cancel(self) -> None:
        # The list is replaced, because an import in another thread may be iterating over it.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    """Stands for a module's own loader until the module runs."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._finder in sys.meta_path:
            self._finder.cancel()
            self._finder.action()


def when_imported(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Calls `action` as soon as the module `name` has been imported, which may be at once. Returns
    a function that cancels the wait."""
    finder = _Finder(name, action)
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel


def _warn(message: str) -> None:
    importlib.import_module("logging").getLogger("kiln").warning("KILN_HOOKS: %s", message)


def _arm(hook: str) -> None:
    def install() -> None:
        try:
            importlib.import_module("kiln." + hook).install()
        except Exception as error:  # noqa: BLE001 (the program's own import must not fail)
            _warn(f"the hook {hook} is not installed: {error}")

    if hook in _SUBJECTS:
        when_imported(_SUBJECTS[hook], install)
    else:
        _warn(f"there is no hook '{hook}'; there are: {', '.join(_SUBJECTS)}")


_armed: set[str] = set()


def arm() -> None:
    """Has each hook that KILN_HOOKS names wait for its subject. A virtual environment may read its
    .pth files twice, so a second call adds nothing."""
    for hook in os.environ.get("KILN_HOOKS", "").replace(",", " ").split():
        if hook not in _armed:
            _armed.add(hook)
            _arm(hook)

"""Works out what a worker and its jobs depend on, where kiln cannot trace them. The result is a
report, whose grammar is in core/deps/report.h. `trust` and `uses` are public: docs/guides/workers.md
describes them. Where kiln traces the worker, nothing here has any effect.

Python raises an audit event for most ways of reaching a file. The functions that examine a path
raise none, so they are wrapped. What Python did before this module began is inferred from what it
has loaded.

Python cannot see what native code or another program reads. So either one makes a report partial,
and the result is then not cached, unless the worker's script has vouched for it.
"""

from __future__ import annotations

import fnmatch
import functools
import importlib
import os
import pathlib
import site
import sys
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, FrameType
from typing import Any

import kiln_imports

# The name of a report's file, or "" if none is wanted. A job's own programs must not inherit these.
_FILE = os.environ.pop("KILN_WORKER_REPORT", "")
_PROGRAM = os.environ.pop("KILN_WORKER_PROGRAM", "")

# These functions of `os` take a path first. Only `open` raises an event, which lacks its `dir_fd`.
_WRAPPED = ("stat", "lstat", "access", "readlink", "open", "getxattr", "listxattr")

# These packages open or examine the files that they are given in Python, where that can be seen.
_packages = {"numpy", "torch"}
# The standard library runs these. Of files they read only /etc/ld.so.cache, which is reported.
_SYSTEM_PROGRAMS = ("uname", "ldconfig")
_programs: set[str] = set()

_LIBRARY_PATH = os.environ.get("LD_LIBRARY_PATH", "").split(":")

_records: set[tuple[str, str]] = set()
_old_libraries: set[str] = set()  # The worker's report has these, so a job's need not.
_stat = os.stat


def trust(*packages: str, programs: tuple[str, ...] = ()) -> None:
    """Vouches that the native code which some packages load, and the programs whose file names
    match some patterns, read no file but those in the job's folder or given to `uses`."""
    _packages.update(packages)
    _programs.update(programs)


def uses(*paths: str | os.PathLike[str]) -> None:
    """Declares that native code or a program reads, or looks for, some files or whole folders."""
    for path in paths if _FILE else ():
        _note_path(path)
        for folder, _, names in os.walk(path, followlinks=True):
            for name in names:
                _note_path(os.path.join(folder, name))


def _note_unknown(action: str) -> None:
    _records.add(("unknown", f"{action}, whose inputs it cannot see"))


def _absolute(path: Any, dir_fd: int | None = None) -> str:
    """Returns a path as the kernel will resolve it now. A ".." stays, as it may follow a link."""
    if isinstance(path, int):
        return os.path.realpath(f"/proc/self/fd/{path}")
    name = os.fsdecode(path)
    if name.startswith("/"):
        return name
    return os.path.join(os.getcwd() if dir_fd is None else _absolute(dir_fd), name)


def _note_path(path: Any, dir_fd: int | None = None, verb: str = "found") -> None:
    """Notes a path that is about to be used. A descriptor was noted when it was opened."""
    if path == "" or (isinstance(path, int) and verb == "found"):
        return
    try:
        absolute = _absolute(path, dir_fd)
    except (TypeError, OSError):  # The call itself is about to fail in the same way.
        return
    if absolute.startswith(("/proc/self/", "/dev/fd/")) or "\0" in absolute:
        return
    try:
        _stat(absolute)
    except OSError:
        verb = "missing"
    _records.add((verb, absolute))


def _note_listing(path: Any) -> None:
    _note_path("." if path is None else path, verb="listed")


def _note_open(path: Any, _mode: object, flags: int) -> None:
    if not (flags & os.O_TRUNC or flags & os.O_ACCMODE == os.O_WRONLY):
        _note_path(path)


class _Wrapper:
    """Stands for a function that takes a path. Like that one, it does not bind as a method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        path = arguments[0] if arguments else options.get("path")
        dir_fd = options.get("dir_fd")
        if dir_fd is not None or self.function.__name__ != "open":
            _note_path(path, dir_fd)
        return self.function(*arguments, **options)


def _wrap_functions() -> None:
    """Puts the wrappers wherever a module or a class holds one of the functions. The import system
    and pathlib have references of their own, and shutil asks what the functions support."""
    wrappers = {getattr(os, name): _Wrapper(getattr(os, name)) for name in _WRAPPED}
    modules = [each for name, each in sys.modules.items() if each and name != __name__]
    classes = [
        each for module in modules for each in vars(module).values() if isinstance(each, type)
    ]
    for owner in (*modules, *classes):
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if type(function) is BuiltinFunctionType and function in wrappers:
                setattr(owner, name, wrappers[function])
    sets = (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks)
    for functions in (*sets, os.supports_effective_ids):
        functions.update([wrappers[each] for each in functions if each in wrappers])


def _wrap_fork_exec() -> None:
    """multiprocessing and joblib start processes as subprocess does, but raise no audit event."""
    names = vars(importlib.import_module("_posixsubprocess"))
    fork_exec = names["fork_exec"]

    def start_process(*arguments: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") != "subprocess":
            _note_unknown("started a process")
        return fork_exec(*arguments)

    names["fork_exec"] = start_process


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _packages


def _is_for_trusted_package() -> bool:
    """Says whether a trusted package led to this call, with none of the user's code in between."""
    frame: FrameType | None = sys._getframe()
    while frame and not _is_trusted(str(frame.f_globals.get("__name__"))):
        path = frame.f_code.co_filename
        if not (path == __file__ or path.startswith("<frozen") or kiln_imports.is_installed(path)):
            return False
        frame = frame.f_back
    return frame is not None


def _note_extension(name: str, path: str) -> None:
    is_standard = "/lib-dynload/" in path
    if not (is_standard or _is_trusted(name) or _is_for_trusted_package()):
        _note_unknown(f"loaded the native module {name}")


def _note_import(name: str, path: str | None, *_: object) -> None:
    """The event has a path only for a native module."""
    if path:
        _note_extension(name, path)


def _note_library_search(name: str) -> None:
    for folder in filter(None, _LIBRARY_PATH):
        _note_path(os.path.join(folder, name))


def _note_dlopen(name: Any) -> None:
    if not name:
        return
    path = os.fsdecode(name)
    if "/" in path:
        _note_path(path)
    else:
        _note_library_search(path)
    if not _is_for_trusted_package():
        _note_unknown(f"loaded the library {path}")


def _find_program(name: str, folder: Any, env: Mapping[Any, Any] | None) -> str | None:
    """Notes the search for a program that is to start in `folder`, and returns its file."""
    places = [""] if "/" in name else os.get_exec_path(env)
    for place in places:
        path = os.path.join(os.fsdecode(folder or ""), place, name)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    return None


def _note_program(name: Any, words: Any, folder: Any, env: Mapping[Any, Any] | None) -> None:
    """Notes a program, and the files that its arguments name. A script is never trusted, since it
    may hand its work to any other program."""
    for word in map(os.fsdecode, words):
        value = word.removeprefix("@").rpartition("=")[2]
        if value.startswith("/"):
            _note_path(value)
    path = _find_program(os.fsdecode(name), folder, env)
    if not path or os.path.basename(path) in _SYSTEM_PROGRAMS:
        return
    is_listed = any(fnmatch.fnmatchcase(os.path.basename(path), each) for each in _programs)
    if not (is_listed and os.access(path, os.R_OK)):
        _note_unknown(f"ran {path}")
        return
    with open(path, "rb") as file:
        if file.read(4) != b"\x7fELF":
            _note_unknown(f"ran the script {path}")


def _note_database(path: Any) -> None:
    if path not in (":memory:", ""):
        _note_unknown(f"opened the database {path}")


# These take the arguments of the audit events of the same names.
_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _note_open,
    "os.listdir": _note_listing,
    "os.scandir": _note_listing,
    "os.chdir": _note_path,
    "os.link": lambda source, _link, dir_fd, _: _note_path(source, None if dir_fd < 0 else dir_fd),
    "os.symlink": lambda target, *_: _note_path(target),
    "import": _note_import,
    "ctypes.dlopen": _note_dlopen,
    "subprocess.Popen": _note_program,
    "os.posix_spawn": lambda name, words, _env: _note_program(name, words, None, None),
    "os.system": lambda *_: _note_unknown("ran a shell command"),
    "os.fork": lambda: _note_unknown("started a process"),
    "os.forkpty": lambda: _note_unknown("started a process"),
    "socket.connect": lambda *_: _note_unknown("connected to a service"),
    "socket.sendto": lambda *_: _note_unknown("connected to a service"),
    "sqlite3.connect": _note_database,
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        _HANDLERS[event](*arguments)


def _note_site_folder(folder: str) -> None:
    """Notes the .pth files in a folder, and the folders that they name."""
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if name.endswith(".pth") and os.path.isfile(os.path.join(folder, name)):
            with open(os.path.join(folder, name), errors="surrogateescape") as file:
                for line in file:
                    if not line.startswith(("#", "import ", "import\t")):
                        _note_path(os.path.join(folder, line.rstrip()))


def _note_pyenv(root: str) -> None:
    """Notes what pyenv's shim chooses a Python by. For the version "system" it searches PATH."""
    _note_path(f"{root}/version")
    _note_listing(f"{root}/versions")
    for folder in pathlib.Path.cwd().parents:
        _note_path(folder / ".python-version")
    for place in os.get_exec_path():
        _note_path(os.path.join(place, os.path.basename(_PROGRAM)))


def _note_start_up() -> None:
    """Notes what Python used before this module could watch it."""
    if os.path.dirname(_PROGRAM) == os.environ.get("PYENV_ROOT", "?") + "/shims":
        _note_pyenv(os.environ["PYENV_ROOT"])
    elif os.path.realpath(_PROGRAM) != os.path.realpath(sys.executable):
        _note_unknown(f"was started by {_PROGRAM}")
    folder = os.path.dirname(sys.executable)
    venv = (f"{folder}/pyvenv.cfg", f"{folder}/../pyvenv.cfg")
    for path in (sys.executable, *venv, *sys.path, "/etc/ld.so.cache", "/etc/ld.so.preload"):
        _note_path(path)
    for path, finder in list(sys.path_importer_cache.items()):
        if finder and os.path.isdir(path):
            _note_listing(path)
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__file__", None) or ""
        _note_path(path)
        _note_path(getattr(module, "__cached__", None) or "")
        for package in getattr(module, "__path__", None) or ():
            _note_listing(package)
        if path.endswith(".so"):
            _note_extension(name, path)
    if not sys.flags.no_site:
        own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        for path in (*site.getsitepackages(), *own):
            _note_site_folder(path)


def _libraries() -> Iterator[str]:
    """Yields the path by which each loaded library was found, which may go through links."""
    import ctypes

    class Loaded(ctypes.Structure):  # This is the start of a dl_phdr_info.
        _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))

    names: list[bytes] = []

    def visit(loaded: Any, _size: int, _context: object) -> int:
        names.append(loaded.contents.name or b"")
        return 0

    types = (ctypes.c_int, ctypes.POINTER(Loaded), ctypes.c_size_t, ctypes.c_void_p)
    ctypes.pythonapi.dl_iterate_phdr(ctypes.PYFUNCTYPE(*types)(visit), None)
    yield from (os.fsdecode(name) for name in names if b"/" in name)


def begin() -> None:
    """Starts to collect the worker's dependencies, if kiln has asked for a report."""
    if _FILE:
        _wrap_functions()
        _wrap_fork_exec()
        sys.addaudithook(_audit)
        _note_start_up()


def begin_job() -> None:
    """Leaves a new fork with only what it goes on to use. kiln adds the worker's report to that."""
    _records.clear()


def write(home: str) -> None:
    """Writes the report of the worker, or of its fork, if kiln has asked for one."""
    if not _FILE:
        return
    try:
        for path in set(_libraries()) - _old_libraries:
            _old_libraries.add(path)
            _note_path(path)
            _note_library_search(os.path.basename(path))
    except ImportError:
        _records.add(("unknown", "has no ctypes with which to list its libraries"))
    fields = [field for record in sorted(_records) for field in record]
    with open(os.path.join(home, _FILE), "wb") as file:
        file.write(os.fsencode("\0".join([*fields, "end", ""])))

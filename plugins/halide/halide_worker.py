"""The warm worker that runs Halide generators written in Python.

It imports Halide once, and each step then runs in a fork. A step's first argument is one of JOBS.
The arguments of `generate` end in a command line for Halide's own driver (driver_arguments.lua).
A generator class is handed to that driver. A plain function, which is the only form that Halide 14
has, is compiled here according to the same command line.
"""

from __future__ import annotations

import ctypes
import inspect
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import kiln_modules
import kiln_reports

kiln_reports.trust("halide", __name__)
hl = kiln_modules.need("halide", "halide")

# The source is staged as generator.py, but that module name would hide a neighbour of that name.
MODULE = "kiln_generator"
FUNCTION = "pipeline"
IS_14 = hasattr(hl, "MachineParams")
EXTENSIONS = {"object": "o", "c_header": "h", "stmt": "stmt", "assembly": "s"}


def describe(target: str) -> None:
    """Prints a target's full name, which interface this Halide has, and the path of its library."""
    try:
        print(hl.Target(target).to_string())
    except Exception as mistake:
        raise kiln_modules.Refusal(mistake) from mistake
    print("14" if IS_14 else "current")
    with open("/proc/self/maps") as maps:
        print(next(line[line.index("/") :] for line in maps if "/libHalide" in line), end="")


def runtime(target: str) -> None:
    """Writes the runtime that a target's pipelines share."""
    hl.compile_standalone_runtime("runtime.o", hl.Target(target))


def reject_options() -> None:
    """Handles std::terminate, as an autoscheduler rejects its options by throwing in a destructor."""
    print("the autoscheduler has refused a name or value in autoscheduler_options", file=sys.stderr)
    os._exit(1)


REJECT_OPTIONS = ctypes.CFUNCTYPE(None)(reject_options)


class Command:
    """A parsed command line for Halide's driver: flags with their values, and then NAME=VALUE."""

    def __init__(self, words: tuple[str, ...]) -> None:
        self.words = words
        self.flags = {word: words[i + 1] for i, word in enumerate(words) if word[0] == "-"}
        self.values = dict(word.split("=", 1) for word in words[2 * len(self.flags) :])
        self.target = hl.Target(self.values["target"])

    def autoscheduler(self) -> Any:
        extra = {key.partition(".")[2]: each for key, each in self.values.items() if "." in key}
        if extra:
            ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"](REJECT_OPTIONS)
        return hl.AutoschedulerParams(self.values.get("autoscheduler", ""), extra)


def with_error_report(method: Callable[..., None]) -> Callable[..., None]:
    """Makes a method report its own exception, since Halide's driver would lose the traceback."""

    def run(*arguments: Any) -> None:
        try:
            method(*arguments)
        except Exception as failure:  # noqa: BLE001
            kiln_modules.report(failure)
            sys.stdout.flush()
            os._exit(1)

    return run


def convert_param(base: Any, name: str, value: object) -> object:
    """Converts a parameter's value. Halide would take any text for true, and cut 2.5 down to 2."""
    if isinstance(value, bool):
        return value
    if not isinstance(getattr(getattr(base, name, None), "_value", None), bool):
        return str(value)
    if value not in ("true", "false"):
        raise kiln_modules.Refusal(f"the parameter '{name}' is true or false, not {value!r}")
    return value == "true"


def run_class(base: Any, params: dict[str, Any], command: Command) -> None:
    """Runs a generator class through Halide's driver.

    From a command line, Halide would take the parameter "false" for true, and would lose the
    autoscheduler's options. So the driver runs a subclass that sets both itself.
    """
    given = {key: convert_param(base, key, each) for key, each in params.items()}

    def start(self: Any) -> None:
        with hl.GeneratorContext(command.target, command.autoscheduler()):
            base.__init__(self)
        for key, each in given.items():
            self._set_generatorparam_value(key, each)

    methods = {
        "__init__": with_error_report(start),
        "configure": with_error_report(base.configure),
        "generate": with_error_report(base.generate),
    }
    name = base.__name__ + "_with_params"
    hl.generator(name=name)(type(name, (base,), methods))
    words = [word for word in command.words if not word.startswith("autoscheduler")]
    sys.argv = [MODULE, "-g", name, *words]
    try:
        hl.main()
    except Exception as failure:
        raise kiln_modules.Refusal(failure) from failure


def autoschedule(pipeline: Any, command: Command) -> str:
    """Applies the autoscheduler, if the command names one, and returns the schedule's source."""
    if "-p" not in command.flags:
        return "// No autoscheduler has been run.\n"
    hl.load_plugin(command.flags["-p"])
    if IS_14:
        machine = hl.MachineParams(command.values["machine_params"])
        results = pipeline.auto_schedule(command.flags["-s"], command.target, machine)
    else:
        results = pipeline.apply_autoscheduler(command.target, command.autoscheduler())
    return str(results.schedule_source)


def run_function(function: Any, params: dict[str, Any], command: Command) -> None:
    """Compiles the pipeline that a function returns, as Halide's driver would."""
    signature = inspect.signature(function)
    if "target" in signature.parameters:
        params["target"] = command.target
    try:
        signature.bind(**params)
    except TypeError as mistake:
        raise kiln_modules.Refusal(f"{function.__name__}{signature}: {mistake}") from None
    made = function(**params)
    if not (isinstance(made, tuple) and len(made) == 2):
        raise kiln_modules.Refusal(f"{function.__name__} must return (inputs, outputs)")
    inputs, outputs = made
    pipeline = hl.Pipeline(outputs)
    with open(f"{FUNCTION}.schedule.h", "w") as schedule:
        schedule.write(autoschedule(pipeline, command))
    files = {
        getattr(hl.OutputFileType, kind): f"{FUNCTION}.{EXTENSIONS[kind]}"
        for kind in command.flags["-e"].split(",")
        if kind != "schedule"
    }
    pipeline.compile_to(files, inputs, FUNCTION, command.target)


def reject_class(*_: object, **__: object) -> None:
    raise kiln_modules.Refusal(
        "Halide 14 has no @hl.generator: write a function that returns (inputs, outputs), "
        f"or run `{sys.executable} -m pip install halide`"
    )


def load(origin: str) -> ModuleType:
    """Imports the source. hl.main is disabled meanwhile, since a script may end by calling it."""
    if IS_14:
        hl.generator = hl.alias = reject_class
    main = getattr(hl, "main", None)
    hl.main = lambda: None
    module = kiln_modules.load(MODULE, "generator.py", origin)
    hl.main = main
    return module


def generators_of(module: ModuleType) -> list[dict[str, Any]]:
    """Returns a module's generators by name, in groups: own classes, functions, imported classes."""
    own: dict[str, Any] = {}
    imported: dict[str, Any] = {}
    for name, each in ({} if IS_14 else hl._generator_helpers._python_generators).items():
        is_own = any(base.__module__ == MODULE for base in each.__mro__)
        (own if is_own else imported)[name.removeprefix(MODULE + ".")] = each
    functions = {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == MODULE and name[0] != "_"
    }
    return [group for group in (own, functions, imported) if group]


def choose(groups: list[dict[str, Any]], wanted: str) -> Any:
    """Returns the generator named `wanted`, or if that is empty the first group's only one."""
    if not groups:
        raise kiln_modules.Refusal("the source has no @hl.generator, and no function")
    if not wanted and len(groups[0]) == 1:
        (wanted,) = groups[0]
    for group in groups:
        if wanted in group:
            return group[wanted]
    raise kiln_modules.Refusal(f"'generator' must be one of: {', '.join(sorted(groups[0]))}")


def generate(origin: str, wanted: str, params: str, *words: str) -> None:
    """Runs a generator. `origin` is the source's real path or "", and `params` is JSON."""
    generator = choose(generators_of(load(origin)), wanted)
    run = run_class if inspect.isclass(generator) else run_function
    command = Command(words)
    # An autoscheduler's option may name a file, such as its weights.
    values = (*command.values.values(), os.environ.get("HL_WEIGHTS_DIR", ""))
    kiln_reports.uses(*(value for value in values if value.startswith("/")))
    run(generator, json.loads(params), command)


JOBS: dict[str, Callable[..., None]] = {
    "describe": describe,
    "runtime": runtime,
    "generate": generate,
}


def job(verb: str, *words: str) -> None:
    JOBS[verb](*words)

"""Launches a live @triton.jit function, which has no other decorator, for kiln.jit.

Triton's own binder says how a call is specialised, so each variant is the kernel that Triton would
compile. Its front end runs here and the rest in a worker, and kiln launches the binary. A call that
has been made before is repeated by C, as core/python/native/launchers.h describes.
"""

import ctypes
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, MockTensor, create_function_from_signature, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _calls, _triton_front
from ._engine import Engine
from ._errors import UsageError
from ._kernels import Kernel, strided
from ._launches import Grid, _device_of, _place, _route
from ._objects import Buffer, Object, Resource
from ._triton_requests import Requests
from ._values import Launch

Source: TypeAlias = tuple[Any, Any, dict[str, Any]]  # These are the arguments of triton.compile.

# C reads these options of a call. A call with any other is bound in Python each time.
_COMMON_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_IMMUTABLE = (tl.dtype, JITFunction)
_DESCRIPTORS_MAX = 1024
_FP32_MAX = float.fromhex("0x1.fffffep127")
_ABSENT = object()
_option_knobs = operator.attrgetter(
    *(name for name in _triton_front.OPTION_KNOBS if hasattr(knobs.compilation, name))
)


@dataclasses.dataclass
class Memory:
    """An array or a buffer, with the two members by which Triton knows a tensor."""

    base: object
    dtype: str
    address: int

    def data_ptr(self) -> int:
        return self.address


@dataclasses.dataclass
class Binding:
    """A call, as Triton specialises it."""

    key: object  # This is equal for the calls that share a variant.
    arguments: dict[str, Any]  # These are by parameter, with the defaults.
    originals: dict[str, Any]  # These are the same, with no `Memory` around an array.
    # Each parameter has a type and a hint, or tuples of them.
    specialization: list[tuple[Any, Any]]
    pack: Callable[[], tuple[Any, ...]]  # This gives the options, signature, constants and hints.
    target: Any

    def passed(self) -> Iterator[tuple[str, str, Any]]:
        """Gives the name, the type and the value of each argument that the binary takes."""
        for (name, value), (kind, _) in zip(
            self.arguments.items(), self.specialization, strict=True
        ):
            if kind != "constexpr":
                yield from _leaves(name, kind, value)


def _leaves(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(kind, tuple):
        for index, (item_kind, item) in enumerate(zip(kind, value, strict=True)):
            yield from _leaves(f"{name}[{index}]", item_kind, item)
    elif kind != "constexpr":
        yield name, kind, value


def _frozen(value: Any) -> object:
    """Returns a key for a value that is compiled in. Python holds 1, 1.0 and True to be equal, and
    also 0.0 and -0.0, where a kernel does not."""
    kind = type(value)
    if value is None or kind is str or kind is int:
        return value
    if isinstance(value, (tuple, list)):
        return kind, *map(_frozen, value)
    if isinstance(value, tl.constexpr):
        return kind, _frozen(value.value)
    if isinstance(value, JITFunction):
        return value.fn, value.cache_key
    if isinstance(value, float) or kind.__hash__ is None:
        return kind, repr(value)
    return kind, value


def gpu_of(value: Any) -> int | None:
    """Returns the index of the GPU that has an argument's memory, if there is one."""
    if isinstance(value, (int, float, str, Object)) or value is None:
        return None
    if isinstance(value, tuple):
        for item in value:
            gpu = gpu_of(item)
            if gpu is not None:
                return gpu
        return None
    if hasattr(value, "get_device"):
        index: int = value.get_device()
        return index if index >= 0 else None
    viewed = _calls.view(value, True)
    return viewed[3] if viewed else gpu_of(getattr(value, "base", None))


def sizes_of(grid: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    """Returns the sizes of a call's grid. `arguments` is for a grid that is a function."""
    sizes = grid(arguments) if callable(grid) else grid
    try:
        listed = tuple(map(operator.index, sizes if isinstance(sizes, (list, tuple)) else [sizes]))
    except TypeError:
        listed = ()
    if not 1 <= len(listed) <= 3:
        raise UsageError("usage", f"a grid is one to three whole numbers, not {sizes!r}")
    return listed


def memory_of(kind: str, value: Any) -> object:
    """Returns what kiln is given for a pointer of the type `kind`: an array of that type, if there
    is one, and otherwise the address. Triton takes any object that has a `data_ptr`."""
    if value is None or isinstance(value, int):
        return ctypes.c_void_p(value) if value else None
    array = value.base if isinstance(value, Memory) else value
    is_array = array is not value or hasattr(array, "__dlpack__")
    if is_array and mangle_type(value)[1:] == kind.removeprefix("*k").removeprefix("*"):
        return array
    return ctypes.c_void_p(value.data_ptr())


def layout_of(descriptor: Any) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """Returns the type, the shape and the strides of a tensor descriptor's memory."""
    return mangle_type(descriptor.base)[1:], tuple(descriptor.shape), tuple(descriptor.strides)


def options_of(descriptor: Any) -> dict[str, object]:
    """Returns a tensor descriptor's options, as descriptors.lua takes them."""
    names = ("padding", "round_f32_to_tf32")
    return {name: getattr(descriptor, name) for name in names if hasattr(descriptor, name)}


class Device:
    """A device's proxy, and those of its fields that would each take a call of Lua."""

    def __init__(self, proxy: Object) -> None:
        self.proxy = proxy
        self.kind: str = proxy.kind
        self.index: int = proxy.index
        self.arch: str = proxy.arch


@dataclasses.dataclass
class _Variant:
    kernel: Kernel
    # C can tell whether an address or an integer is a multiple of 16, and nothing else that Triton
    # may have assumed, such as the size of a tensor's storage.
    assumes_only_alignment: bool


class Function:
    """A JITFunction and its variants. `arch` is by default that of each call's device."""

    is_interpreted = False

    def __init__(self, engine: Engine, function: Any, arch: str | None) -> None:
        self.engine = engine
        self.function = function
        self.names: list[str] = function.arg_names
        self.name: str = function.fn.__name__
        self.lua = engine.run("return require 'kiln.plugins.triton.live'")
        self.arch = arch
        self._place_names = {"device", "stream"} - {*self.names}
        self._binders: dict[str, tuple[Any, Any]] = {}
        self._devices: dict[object, Device] = {}
        self._variants: dict[object, _Variant] = {}
        self._launchers: dict[object, _Launcher] = {}
        self._descriptor = functools.lru_cache(_DESCRIPTORS_MAX)(self._new_descriptor)

    def launch(self, grid: Grid, arguments: tuple[object, ...], named: dict[str, Any]) -> None:
        """Launches the function. Like Triton, this calls its hooks and checks its globals."""
        function = self.function
        for hook in function.pre_run_hooks:
            hook(*arguments, **named)
        for (name, _), (value, scope) in function.used_global_vals.items():
            if scope.get(name, _ABSENT) != value:
                raise RuntimeError(
                    f"{self.name} was compiled when the global variable {name} was {value}, and it "
                    f"is now {scope.get(name, 'undefined')}"
                )
        state = function.debug, knobs.runtime.debug, _option_knobs(knobs.compilation)
        launcher = self._launchers.get(state) or self._launchers.setdefault(state, _Launcher(self))
        launcher[grid](*arguments, **named)

    def place_in(self, named: Mapping[str, Any]) -> tuple[Any, Any]:
        """Returns a call's `device` and `stream`. A parameter of the same name takes precedence."""
        device = named.get("device") if "device" in self._place_names else None
        stream = named.get("stream") if "stream" in self._place_names else None
        return device, stream

    def locate(self, values: tuple[object, ...], device: Any, stream: Any) -> Device:
        """Returns the device that a call with these arguments runs on."""
        chosen = _device_of(gpu_of(values), device, stream)
        if chosen is None and isinstance(stream, Resource):
            chosen = stream.device
        if chosen is None:
            chosen = next((x.device for x in values if isinstance(x, Buffer)), None)
        if isinstance(chosen, Object):
            return Device(chosen)
        if chosen is None:
            return Device(self.lua["device"](self.arch, None))
        if chosen not in self._devices:
            self._devices[chosen] = Device(self.lua["device"](self.arch, chosen))
        return self._devices[chosen]

    def bind(self, arch: str, arguments: tuple[object, ...], named: dict[str, Any]) -> Binding:
        """Has Triton specialise a call."""
        if arch not in self._binders:
            made = make_backend(_triton_front.target_of(arch))
            signature, parameters = self.function.signature, self.function.params
            self._binders[arch] = made, create_function_from_signature(signature, parameters, made)
        backend, binder = self._binders[arch]
        keywords = {name: x for name, x in named.items() if name not in self._place_names}
        named = _triton_front.with_knobs(self.function, keywords)
        try:
            bound, specialization, options = binder(*arguments, **named)
            originals = bound
        except TypeError:
            originals = self._by_parameter(arguments, named)
            arguments, named = self.converted(self._for_triton, arguments, named)
            bound, specialization, options = binder(*arguments, **named)
        key = arch, _frozen(specialization), _frozen(sorted(options.items()))
        pack = functools.partial(
            self.function._pack_args, backend, named, bound, specialization, options
        )
        return Binding(key, bound, originals, specialization, pack, backend.target)

    def converted(
        self, convert: Callable[[Any], object], arguments: tuple[Any, ...], named: Mapping[str, Any]
    ) -> tuple[tuple[object, ...], dict[str, Any]]:
        """Applies `convert` to each argument that is no tl.constexpr, or to the items of a tuple."""

        def deeply(value: Any) -> object:
            if not isinstance(value, tuple):
                return convert(value)
            return getattr(value, "_make", tuple)(map(deeply, value))

        constants = set(self.function.constexprs)
        others = {name for at, name in enumerate(self.names) if at not in constants}
        return (
            tuple(x if at in constants else deeply(x) for at, x in enumerate(arguments)),
            {name: deeply(x) if name in others else x for name, x in named.items()},
        )

    def source_of(self, binding: Binding) -> Source:
        """Returns what Triton would compile for a call. It refers to none of the call's memory."""
        options, signature, constants, hints = binding.pack()
        return ASTSource(self.function, signature, constants, hints), binding.target, vars(options)

    def request_for(self, source: Source) -> Any:
        """Runs Triton's front end, and returns the request that does the rest."""
        try:
            return Requests(self.engine).make(*source, strict=True)
        except _triton_front.Unsupported as reason:
            raise UsageError("usage", f"kiln cannot compile {self.name}: {reason}") from None

    def variant_for(self, binding: Binding) -> _Variant:
        """Returns a call's variant, and builds it if it is new."""
        variant = self._variants.get(binding.key)
        if not variant:
            source = self.source_of(binding)
            kernel = self.engine.load("triton", **self.request_for(source))
            assumed = {name for hints in source[0].attrs.values() for name, _ in hints}
            variant = _Variant(kernel, assumed <= {"tt.divisibility"})
            self._variants[binding.key] = variant
        return variant

    def for_launch(self, name: str, kind: str, value: Any, device: Device) -> object:
        """Returns what a loaded kernel is given for an argument."""
        if kind[0] == "*":
            memory = memory_of(kind, value)
            return memory if isinstance(memory, (ctypes.c_void_p, type(None))) else strided(memory)
        if kind in ("fp32", "fp64") and type(value) is not float:
            value = float(value)
        if kind == "fp32" and abs(value) > _FP32_MAX:
            return ctypes.c_float(value).value  # Triton's launcher makes an infinity of it too.
        if not isinstance(value, TensorDescriptor):
            return value
        if gpu_of(value) != device.index:
            mistake = "describes memory that is not on the launch's device"
            raise UsageError("usage", f"{self.name}: the argument '{name}' {mistake}")
        return self._descriptor(
            value.base.data_ptr(),
            layout_of(value),
            tuple(value.block_shape),
            tuple(options_of(value).items()),
        )

    def _new_descriptor(self, address: int, layout: Any, block: Any, options: Any) -> object:
        described = dict(zip(("type", "shape", "strides"), layout, strict=True))
        return self.lua["descriptor"](ctypes.c_void_p(address), described, block, dict(options))

    def _for_triton(self, value: Any) -> object:
        """Wraps memory that kiln takes and Triton does not."""
        is_array = hasattr(value, "__dlpack__") and not hasattr(value, "data_ptr")
        if not (is_array or isinstance(value, Buffer)):
            return value
        described = self.engine._bridge.send("call", Launch(self.lua["describe"], value))
        return Memory(value, described["type"], described["address"])

    def _by_parameter(self, arguments: tuple[object, ...], named: dict[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments by name. Its error, unlike the binder's, names the function."""
        own = {name: value for name, value in named.items() if name in self.names}
        try:
            bound = self.function.signature.bind(*arguments, **own)
        except TypeError as mistake:
            raise TypeError(f"{self.name}: {mistake}") from None
        bound.apply_defaults()
        return dict(bound.arguments)


class Interpreted(Function):
    """A function that was defined under TRITON_INTERPRET, which Triton runs itself."""

    is_interpreted = True

    def launch(self, grid: Grid, arguments: tuple[object, ...], named: dict[str, Any]) -> None:
        self.function[functools.partial(sizes_of, grid)](*arguments, **named)


def mock(value: Any) -> object:
    """Turns a dtype of PyTorch's, or a type such as "*fp32", into aligned memory of that type."""
    if isinstance(value, str) and value.startswith("*"):
        return MockTensor(value[1:])
    return MockTensor.wrap_dtype(value)


class _Launcher(_calls.JitLauncher):
    """The routes of a function, for one state of Triton's knobs."""

    def __init__(self, owner: Function) -> None:
        parameters = owner.function.signature.parameters.values()
        usual = inspect.Parameter.POSITIONAL_OR_KEYWORD
        options = [name for name in _COMMON_OPTIONS if name not in owner.names]
        exact = {*options, *(owner.names[at] for at in owner.function.constexprs)}
        self._owner = owner
        self._names = (*owner.names, *options)
        self._defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        self._has_usual_parameters = all(each.kind is usual for each in parameters)
        self._exact = exact
        self._readable = {*self._names, "device", "stream"}
        super().__init__(_place, self._names, len(owner.names), exact, 0, _IMMUTABLE, True)

    def _launch(self, grid: Grid, /, *arguments: object, **named: Any) -> object:
        owner = self._owner
        given_device, stream = owner.place_in(named)
        everything = (*arguments, *named.values())
        device = owner.locate(everything, given_device, stream)
        binding = owner.bind(owner.arch or device.arch, arguments, named)
        variant = owner.variant_for(binding)
        passed = list(binding.passed())
        values = [owner.for_launch(*each, device) for each in passed]
        options = {
            "grid": sizes_of(grid, binding.originals),
            "device": device.proxy,
            "stream": stream,
        }
        given = dict(zip(owner.names, arguments, strict=False)) | named
        if not (variant.assumes_only_alignment and self._can_repeat(given, passed, values)):
            variant.kernel.launch(*values, **options)
            return None
        described = variant.kernel._launch_in_lua(*values, **options)
        if not described:
            return None
        positions = [self._names.index(name) for name, _, _ in passed]
        return _route(described, self._defaults, positions)

    def _can_repeat(
        self, given: dict[str, Any], passed: list[tuple[str, str, Any]], values: list[object]
    ) -> bool:
        """Whether C can read a call, and pass its arguments as they are."""
        memory = {name for name, kind, value in passed if kind[0] == "*" and value is not None}
        if not (memory and self._has_usual_parameters) or given.keys() - self._readable:
            return False
        if any(isinstance(x, ctypes.c_void_p) for x in values):
            return False
        if any(
            type(x) is float and x is not was for (_, _, was), x in zip(passed, values, strict=True)
        ):
            return False
        return all(
            name in memory
            or isinstance(value, (int, float))
            or type(value) in (str, type(None))
            or (name in self._exact and isinstance(value, _IMMUTABLE))
            or name in self._readable.difference(self._names)
            or (name in self._exact and name not in given)
            for name, value in (self._defaults | given).items()
        )

"""The proxies of GPU and Triton kernels, Halide pipelines and kiln.jit kernels.

Their launches are in _launches.py, and this file has their other methods.
"""

from typing import TYPE_CHECKING, Any

from ._futures import Future, completer_of
from ._launches import JitLaunches, Launches
from ._objects import one_table
from ._reducers import Definition
from ._values import Message

if TYPE_CHECKING:
    from ._tuning import TunedKernel


def strided(tensor: object) -> object:
    """Wraps an argument so that it need not be contiguous. The kernel must use its strides."""
    return {"\0strided": tensor}


class Kernel(Launches, kind="kernel"):
    """A GPU kernel, a Triton kernel or a Halide pipeline."""

    def __call__(self, /, *arguments: object, **named: object) -> None:
        """Runs a Halide pipeline, which needs no options and also takes its arguments by name."""
        self.launch(*one_table(arguments, named))


class JitKernel(JitLaunches, Definition, kind="jit"):
    """A kernel that is called as `kernel[grid](...)`, and is specialised to its arguments."""

    def warm(self, /, *arguments: object, **named: object) -> Future:
        """Builds the variant for these arguments, and returns a future of its artifact.

        A type's name may stand for any argument. With `wait=False` the build goes on after this
        returns, so that many variants build at once, and in groups.
        """
        # A parameter of the kernel takes precedence over an option of the same name.
        should_wait = "wait" in self._names or named.pop("wait", True)
        variant = self._bridge.call("warm", self, self._exactly(self._bind(arguments, named)))
        job = self._bridge.start("await_variant", Message(variant))
        future = completer_of(self._bridge).watch(job)
        if should_wait:
            future.result()
        return future

    def tune(self, /, **fields: Any) -> "TunedKernel":
        """Returns a kernel that chooses the constants in `space` itself, by timing them.

        The keywords are the fields of Lua's kernel:tune, such as `space`, `key` and `where`.
        """
        from ._tuning import tune_kernel

        return tune_kernel(self, fields)

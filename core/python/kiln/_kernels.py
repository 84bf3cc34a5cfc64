"""The proxies of GPU and Triton kernels, Halide pipelines and kiln.jit kernels.

Their launches are in _launches.py, and this file has their other methods.
"""

from ._launches import JitLaunches, Launches
from ._objects import one_table


def strided(tensor: object) -> object:
    """Wraps an argument so that it need not be contiguous. The kernel must use its strides."""
    return {"\0strided": tensor}


class Kernel(Launches, kind="kernel"):
    """A GPU kernel, a Triton kernel or a Halide pipeline."""

    def __call__(self, /, *arguments: object, **named: object) -> None:
        """Runs a Halide pipeline, which needs no options and also takes its arguments by name."""
        self.launch(*one_table(arguments, named))


class JitKernel(JitLaunches, kind="jit"):
    """A kernel that is called as `kernel[grid](...)`, and is specialised to its arguments."""

    def warm(self, /, *arguments: object, **named: object) -> None:
        """Builds the variant for these arguments. A type's name may stand for any of them."""
        self._bridge.call("warm", self, self._exactly(self._bind(arguments, named)))

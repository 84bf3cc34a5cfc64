"""Joins kiln to PyTorch: kernels become custom operators, and torch.compile builds with kiln."""

from . import Engine
from ._operators import custom_op
from ._patches import Patches

__all__ = ["custom_op", "install"]


def install(engine: Engine | None = None) -> None:
    """Makes Inductor get its C++ libraries from `engine`, or from the default engine."""
    from . import _inductor_kernels  # This is slow to import.

    _inductor_kernels.install(Patches(), engine)

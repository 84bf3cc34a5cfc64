"""Joins kiln to PyTorch: kernels become custom operators, and torch.compile builds with kiln."""

from . import Engine
from ._operators import custom_op

__all__ = ["custom_op", "install"]


def install(engine: Engine | None = None) -> None:
    """Makes Inductor get its C++ libraries from `engine`, or from the default engine."""
    from . import _inductor  # This is slow to import, and fits only one version of PyTorch.

    _inductor.install(engine)

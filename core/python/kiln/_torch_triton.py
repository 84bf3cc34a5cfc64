"""Installs kiln.triton as a part of kiln.torch, unless the program has installed that itself."""

from . import Engine, triton
from ._patches import Patches


def install(patches: Patches, engine: Engine | None) -> None:
    if triton._hook or not triton.install(engine):
        return
    ours = triton._hook

    def uninstall() -> None:
        if triton._hook is ours:
            triton.uninstall()

    patches.on_undo(uninstall)

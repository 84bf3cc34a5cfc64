"""Puts kiln-cc in front of Inductor's C++ compiler through a public setting, for a PyTorch that no
patch fits. The setting is part of Inductor's own keys, so this is the last resort."""

import shlex

from torch._inductor import config

from . import Engine
from ._patches import Patches
from ._torch_commands import KILN_CC, own_settings, without_launcher


def install(patches: Patches, engine: Engine | None) -> None:
    settings = own_settings(engine)
    # The settings go into a command line, which other users can read.
    if config.force_disable_caches or any(each.is_secret for each in settings):
        return
    prefix = ["env", *(f"{each.variable}={each.text}" for each in settings), KILN_CC]
    original = config.cpp.cxx
    compilers = [original] if isinstance(original, str) else original
    cached = [shlex.join([*prefix, *without_launcher(shlex.split(x))]) for x in compilers if x]
    # Inductor takes the first that runs. So one that accepts only a single word goes on as before.
    config.cpp.cxx = ours = (*cached, *compilers)

    def restore() -> None:
        if config.cpp.cxx == ours:
            config.cpp.cxx = original

    patches.on_undo(restore)

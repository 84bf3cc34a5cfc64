"""Builds a wheel: runs `./dev python`, and tells hatchling to pack the folder that it makes."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A package manager must not install system packages behind its user's back.
        environment = os.environ | {"PYTHON": sys.executable, "KILN_DEV_INSTALL": "never"}
        subprocess.run([Path(self.root, "dev"), "python"], env=environment, check=True)
        platform = sysconfig.get_platform().replace("-", "_")
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
        for name in ("kiln", "_kiln_hooks.py", "kiln_hooks.pth"):
            build_data["force_include"][f"build/python/{name}"] = name
        # A build starts kiln-cc for every command, so it must not be a Python script.
        build_data["shared_scripts"]["build/bin/kiln-cc"] = "kiln-cc"

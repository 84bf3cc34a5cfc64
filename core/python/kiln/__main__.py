"""Runs the kiln command that is installed inside the package, for `kiln` and `python -m kiln`."""

import os
import sys

from ._jobs import TREE


def main() -> None:
    # Workers run in this interpreter, as after `import kiln`, unless a setting names another.
    os.environ["KILN_DEFAULT_PYTHON"] = sys.executable or "python3"
    os.execv(TREE / "bin" / "kiln", ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()

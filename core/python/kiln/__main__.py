"""Makes `python -m kiln` run the kiln command that is installed inside the package."""

import os
import sys

from ._c import TREE

os.execv(TREE / "bin" / "kiln", ["kiln", *sys.argv[1:]])

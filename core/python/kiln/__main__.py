"""`python -m kiln` is the kiln command."""

import os
import sys

from ._c import TREE

os.execv(TREE / "bin" / "kiln", ["kiln", *sys.argv[1:]])

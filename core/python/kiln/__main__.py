"""Makes `python -m kiln` run the kiln command that is installed inside the package."""

import os
import sys

from ._c import TREE

# Workers run in this interpreter, as they do after `import kiln`, unless a setting names another.
os.environ["KILN_DEFAULT_PYTHON"] = sys.executable or "python3"
os.execv(TREE / "bin" / "kiln", ["kiln", *sys.argv[1:]])

"""Time a pretrained model's first call under torch.compile, and print {"seconds": ...}.

The model is loaded first. The time then runs from before `import kiln.torch`, or else from before
torch.compile, to the first result. So both sides pay for importing Inductor. The states are:

  empty   Every cache is empty. So is the temporary folder, where Inductor precompiles its header.
  node    Only kiln's cache is filled.
  floor   Every build and probe is done, but the graph must be lowered again.
  warm    Every cache is filled.

A state other than `empty` starts from what earlier runs left in the folder. If there were none,
another process first fills it.
"""

import argparse
import compileall
import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import timeline

# These are the folders that each state lacks.
REMOVED = {
    "empty": ["kiln", "tmp"],
    "node": ["tmp"],
    "floor": ["tmp/inductor/fxgraph", "tmp/inductor/aotautograd"],
    "warm": [],
}


def enter_state(folder: Path, state: str) -> None:
    for name in REMOVED[state]:
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder / "tmp")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "tmp/inductor")
    os.environ["KILN_CACHE_DIR"] = str(folder / "kiln")
    os.environ["KILN_IDLE"] = "3"  # The runner is gone before the next process has its model.


def compile_bytecode() -> None:
    """Gives kiln's package the bytecode that pip would, and that PyTorch has."""
    spec = importlib.util.find_spec("kiln")
    assert spec and spec.origin, "put build/python on PYTHONPATH"
    compileall.compile_dir(Path(spec.origin).parent, quiet=1)


def measure(name: str, side: str, watch: contextlib.AbstractContextManager[None]) -> dict[str, Any]:
    # PyTorch reads the variables of `enter_state` when it is imported.
    import torch
    from pretrained import MODELS

    model, batch = MODELS[name]()
    with torch.no_grad(), watch:
        start = time.perf_counter()
        if side == "kiln":
            import kiln.torch

            kiln.torch.install()
        torch.compile(model.eval())(batch)
        report = {"seconds": time.perf_counter() - start}
    if side == "kiln":
        report |= {field: kiln.stats()[field] for field in ("compiles", "grouped", "hits")}
    return report


def run(arguments: argparse.Namespace, root: Path) -> None:
    folder = root.resolve() / arguments.model / arguments.side
    if arguments.state != "empty" and not folder.exists():
        fill = [sys.executable, "-B", __file__, arguments.model, arguments.side, "empty"]
        subprocess.run([*fill, "--folder", str(root)], check=True, stdout=subprocess.DEVNULL)
    enter_state(folder, arguments.state)
    compile_bytecode()
    watch = timeline.printed(folder) if arguments.timeline else contextlib.nullcontext()
    print(json.dumps(measure(arguments.model, arguments.side, watch)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="distilgpt2, resnet18 or whisper")
    parser.add_argument("side", choices=("stock", "kiln"))
    parser.add_argument("state", choices=REMOVED)
    parser.add_argument("--folder", type=Path, help="where to keep the caches for later runs")
    parser.add_argument("--timeline", action="store_true", help="print what ran when")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        run(arguments, arguments.folder or Path(temporary))


if __name__ == "__main__":
    main()

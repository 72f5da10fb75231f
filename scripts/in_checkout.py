"""Runs this interpreter on the checkout's code without installing it: `python scripts/in_checkout.py ARGS`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "pretrain_engine")
        shutil.copytree(ROOT / "engine", package)
        shutil.copytree(ROOT / "providers", package / "providers")
        search_path = os.pathsep.join(filter(None, [folder, str(ROOT), os.environ.get("PYTHONPATH")]))
        sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=os.environ | {"PYTHONPATH": search_path}))

#!/usr/bin/env bash
# Runs the images' install script without Docker: on the files that .dockerignore lets in, and in a new
# environment that borrows .venv's packages as its base.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

.venv/bin/python - "$scratch" <<'PYTHON'
import shutil, sys, sysconfig, venv
from pathlib import Path

scratch = Path(sys.argv[1])
for line in Path(".dockerignore").read_text().splitlines():
    for path in Path().glob(line[1:]) if line.startswith("!") else ():
        (scratch / "source" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, scratch / "source" / path)
venv.create(scratch / "base", with_pip=True, symlinks=True)
(packages,) = (scratch / "base").glob("lib/*/site-packages")
(packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
PYTHON

export PATH="$scratch/base/bin:$PATH" CUDA_VISIBLE_DEVICES=
"$scratch/source/docker/install.sh" cpu
# The images' way to run gpu-check finds all its files, and so gets as far as the missing GPU.
said=$(make -C "$scratch/source" gpu-check PYTHON=python 2>&1 || true)
grep "needs a CUDA GPU" <<<"$said" || { echo "$said" >&2 && exit 1; }

#!/usr/bin/env bash
# Runs the GPU bundle as a borrowed machine would, but on the CPU: from a copy, with an empty home, no network, and a
# Python that has only torch. The arguments go to gpu-check.
set -euo pipefail
cd "$(dirname "$0")/.."

isolated=(unshare --map-root-user --net)
if ! "${isolated[@]}" ip link set lo up; then
  echo "The rehearsal cuts off the network with a namespace. It needs unshare, ip, and leave to make one." >&2
  exit 1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/home"
cp -R build/gpu-bundle "$scratch/bundle"

python=$scratch/bare/bin/python
.venv/bin/python -m venv --without-pip "$scratch/bare"
uv=$(PATH="$PATH:$PWD/build/uv/bin" command -v uv || true)
if [ -z "$uv" ] || ! "$uv" pip install --quiet --python "$python" --constraint constraints.txt torch; then
  .venv/bin/python -m pip --python "$python" install --quiet --constraint constraints.txt torch
fi

report=$PWD/build/gpu-bundle-rehearsal.json
cd "$scratch"
"$python" -c 'from importlib.metadata import distributions as d; print("Installed:", *sorted(p.name for p in d()))'
# Ranks talk over the loopback interface, which a new namespace has switched off.
"${isolated[@]}" sh -c 'ip link set lo up && exec "$@"' sh \
  env -i HOME="$scratch/home" PATH=/usr/bin:/bin "$python" bundle/run.py --rehearse --output "$report" "$@"

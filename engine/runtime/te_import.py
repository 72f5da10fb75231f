"""Whether Transformer Engine imports, and with which cuDNN. Imports no torch until it is asked."""

import inspect
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pretrain_engine.runtime.environment import set_for_this_process

TESTED_RELEASE = "2.18.0"
NOT_INSTALLED = "is not installed"
_PACKAGE = "transformer_engine"


@cache
def te_problem() -> str | None:
    """Why TE cannot be imported, or None where it can. A TE that fails is hidden from later imports.

    Megatron expects an ImportError of a missing TE. An installed one raises OSError without a driver, and one that
    was built for another torch imports without its `pytorch` part.
    """
    if find_spec(_PACKAGE) is None:
        return NOT_INSTALLED
    try:
        import_module(f"{_PACKAGE}.pytorch")
    except Exception as error:
        for name in [name for name in sys.modules if name.startswith(f"{_PACKAGE}.")]:
            del sys.modules[name]
        sys.modules[_PACKAGE] = None  # type: ignore[assignment]
        first_line = str(error).strip().partition("\n")[0]
        return f"does not import ({type(error).__name__}: {first_line})"
    return None


def te_release() -> str:
    """Without the commit that NVIDIA's images add."""
    version: str = import_module(_PACKAGE).__version__
    return version.partition("+")[0]


def te_has_softcapping() -> bool:
    return "softcap" in inspect.signature(import_module(f"{_PACKAGE}.pytorch").DotProductAttention.__init__).parameters


class _BeforeImports:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "megatron.core":
            te_problem()
        elif name == f"{_PACKAGE}.common":  # which loads TE's libraries
            _point_at_torchs_cudnn()


def _point_at_torchs_cudnn() -> None:
    """TE prefers a system's cuDNN. Beside torch's, that cannot load its own parts, and TE's fused attention fails."""
    import_module("torch")
    with suppress(OSError):  # only Linux tells what a process has loaded
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            library = Path(os.fsdecode(line.split(maxsplit=5)[-1]))
            if library.name.startswith("libcudnn.so"):
                set_for_this_process("CUDNN_HOME", str(library.parent))
                return


def try_te_before_megatron() -> None:
    """A user's script may import Megatron, or TE, long before it calls the engine."""
    sys.meta_path.insert(0, _BeforeImports())

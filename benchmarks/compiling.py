"""Makes a short run compile its kernels, as a long one does by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def forced_compiling(keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives the keywords to train with, inside the block. A run on a CPU compiles nothing all the same."""
    with patch("pretrain_engine.kernels.tuning.WORTH_COMPILING", 0):
        yield keywords

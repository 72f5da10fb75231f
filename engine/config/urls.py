"""Refuses a URL where a path belongs. As a path, `s3://lab/run` would be a local folder named `s3:`."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pretrain_engine.config.errors import Problem

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, since `Path` drops the second


def is_url(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(_SCHEME.match(str(value)))


def url_problems(name: str, value: Any) -> Iterator[Problem]:
    """`value` is a path, or a list or a dict that holds some."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    for each in value if isinstance(value, list | tuple) else [value]:
        if is_url(each):
            url = re.sub(r":/+([^/]*@)?", "://", str(each), count=1).partition("?")[0]  # without credentials
            fix = "Give a path on a disk, or on a mount of that store."
            if url.startswith("hf://"):
                fix = "Write hf:OWNER/NAME for a dataset on the hub, and OWNER/NAME for a model."
            yield Problem(f"{name} is the URL {url}, and the engine opens only paths.", fix, keywords=[name])

"""Reads `step_batch_size_schedule`, which is spelt as in Megatron: "0:768 250B:1536"."""

import re
from decimal import Decimal
from typing import NamedTuple

from pretrain_engine.config.errors import ConfigError, Problem

NAME = "step_batch_size_schedule"
_NUMBER = r"(\d{1,18}(?:\.\d{1,18})?(?:E\+?\d{1,2})?)([KMBT]?)"
_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class BatchSize(NamedTuple):
    from_tokens: int  # that the run has consumed
    samples: int


def read_schedule(text: str) -> list[BatchSize]:
    """In the order in which they take effect."""
    sizes = []
    for entry in re.sub(r"\s*:\s*", ":", text).replace(",", " ").split():
        found = re.fullmatch(f"{_NUMBER}:{_NUMBER}", entry.upper())
        if not found:
            raise _refusal(text, f"{entry!r} is not of the form TOKENS:SIZE")
        sizes.append(BatchSize(_number(found[1], found[2]), _number(found[3], found[4])))
    sizes.sort()
    if not sizes or sizes[0].from_tokens != 0:
        raise _refusal(text, "it gives no size from token 0")
    if len({size.from_tokens for size in sizes}) < len(sizes):
        raise _refusal(text, "it gives two sizes from the same token")
    if not all(size.samples for size in sizes):
        raise _refusal(text, "it has a batch of no samples")
    return sizes


def _number(digits: str, suffix: str) -> int:
    return int(Decimal(digits) * _FACTORS[suffix])


def _refusal(text: str, cause: str) -> ConfigError:
    fix = 'Write each batch size after the tokens from which it holds, as in "0:768 250B:1536".'
    return ConfigError(Problem(f"{NAME}={text!r} is not valid: {cause}.", fix, keywords=[NAME]))

"""gloo twins of Megatron's groups. A value that the host needs travels there, so no rank waits for its GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from pretrain_engine.config.keywords import Settings
from pretrain_engine.runtime.ranks import Ranks

_twins: dict[Any, Any] = {}


@contextmanager
def host_groups(s: Settings, ranks: Ranks) -> Iterator[None]:
    """Every rank must enter it."""
    groups = [parallel_state.get_pipeline_model_parallel_group()]
    if s.isolates_documents:
        groups.append(parallel_state.get_tensor_model_parallel_group())
    timeout = timedelta(minutes=s.distributed_timeout_minutes)
    try:
        for group in groups:
            if group.size() > 1 and dist.get_backend(group) != "gloo":
                members = sorted(ranks.union([tuple(dist.get_process_group_ranks(group))]))
                _twins[group], _ = dist.new_subgroups_by_enumeration(list(map(list, members)), timeout, "gloo")
        yield
    finally:
        while _twins:
            dist.destroy_process_group(_twins.popitem()[1])


def on_host(group: Any) -> Any:
    return _twins.get(group, group)

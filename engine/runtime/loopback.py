"""Keeps a job on one machine off the network.

torch's store, gloo and NCCL ask for no key, and the ranks unpickle what reaches them that way.
"""

import os
import socket
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TYPE_CHECKING

from pretrain_engine.runtime.environment import variables

if TYPE_CHECKING:
    from torch.distributed import TCPStore

ADDRESS = "127.0.0.1"
# Without them, gloo listens on the address of the host's name, and NCCL on any interface but this one.
INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}


def is_one_machine() -> bool:
    """`MASTER_ADDR` cannot tell: the first of several nodes may know itself as localhost."""
    import torch.distributed as dist

    ranks = os.environ.get("WORLD_SIZE", "1")
    if dist.is_initialized():  # perhaps by the user's script, from Slurm's or MPI's variables
        ranks = str(dist.get_world_size())
    return ranks == os.environ.get("LOCAL_WORLD_SIZE", "1")


def only_on_one_machine() -> AbstractContextManager[None]:
    """Around a run. It overrides the user's interfaces, which clusters set for all jobs, for those of several nodes."""
    return variables(INTERFACES if is_one_machine() else {})


def host_store(port: int = 0, timeout: timedelta = timedelta(minutes=5)) -> "TCPStore":
    """On a socket of ours, since torch's own listens on all interfaces, whichever host it is given.

    A store that this process later opens on the same port shares this one's server.
    """
    from torch.distributed import TCPStore

    listener = socket.create_server((ADDRESS, port), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return TCPStore(
        ADDRESS, port, is_master=True, timeout=timeout, multi_tenant=True, master_listen_fd=listener.detach()
    )

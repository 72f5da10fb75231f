"""Ranks that stay alive between tests, because starting them costs more than a tiny run."""

import gc
import multiprocessing
import os
import pickle
import time
import traceback
from multiprocessing.connection import wait

import pytest

from benchmarks.forked_ranks import forking, free_port, rank_variables


def set_imports_aside():
    """Each run and save collects garbage, which takes half a second with the libraries' objects in view.

    Only before any run: one whose objects were set aside would keep its threads for ever.
    """
    import pretrain_engine.training.run  # noqa: F401

    gc.freeze()


def _serve(variables, connection, prepare):
    os.environ.update(variables)
    if prepare:
        prepare()
    set_imports_aside()
    while request := connection.recv_bytes():
        try:
            folder, function, args, kwargs = pickle.loads(request)
            os.chdir(folder)
            reply = (True, function(*args, **kwargs))
        except BaseException:
            reply = (False, traceback.format_exc())
        connection.send_bytes(pickle.dumps(reply))


class World:
    def __init__(self, size, prepare=None):
        """With `prepare`, each rank is a new interpreter, which calls that before it imports the libraries."""
        self.size = size
        self._prepare = prepare
        self._ranks = {}

    def _start(self):
        context = multiprocessing.get_context("spawn") if self._prepare else forking()
        port = free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            variables = rank_variables(rank, self.size, port)
            process = context.Process(target=_serve, args=(variables, theirs, self._prepare))
            process.start()
            theirs.close()
            self._ranks[ours] = process

    def run(self, function, *args, timeout=180, **kwargs):
        """Each rank's result. A failure or a time-out fails the test, and the next one gets new ranks."""
        if self.size == 1 and not self._prepare:
            return [function(*args, **kwargs)]
        if not self._ranks:
            self._start()
        for connection in self._ranks:
            connection.send_bytes(pickle.dumps((os.getcwd(), function, args, kwargs)))
        results, deadline = {}, time.monotonic() + timeout
        try:
            while waiting := [connection for connection in self._ranks if connection not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                if not ready:
                    pytest.fail(f"{len(waiting)} of {self.size} ranks did not finish in {timeout} s")
                succeeded, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                if not succeeded:
                    pytest.fail(results[ready[0]], pytrace=False)
        except BaseException:
            self.stop()
            raise
        return [results[connection] for connection in self._ranks]

    def stop(self):
        for process in self._ranks.values():
            process.kill()
            process.join()
        self._ranks = {}

"""Work shared among the processes that torchrun starts.

Rank 0 runs the command. It alone reads files, samples batches, writes and prints. The others run the
tasks that it sends, models included, and end when it does.
"""

import gc
import io
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from leakgauge.errors import LeakgaugeError
from leakgauge.progress import log

# Our own record, since a program that calls leakgauge may have a process group for other ends.
rank, size = 0, 1
_PATIENCE = timedelta(days=30)  # rank 0 may work alone for long; a rank that dies is noticed at once


class Lost(LeakgaugeError):
    """Another rank has ended."""


def lead(command: Callable[[], int]) -> int:
    """The command's exit code on rank 0, and 0 on the others."""
    global rank, size
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
    rank, size = dist.get_rank(), dist.get_world_size()
    try:
        if rank == 0:
            return command()
        log.setLevel(logging.ERROR)
        with suppress(Lost, KeyboardInterrupt):
            serve()
        return 0
    finally:
        rank, size = 0, 1
        dist.destroy_process_group()


def order(task: Callable[[], object]) -> None:
    """The other ranks call it."""
    from_leader(task)


def serve() -> NoReturn:
    while True:
        from_leader(None)()
        gc.collect()  # frees its model


def spread[T, R](work: Callable[[Sequence[T]], list[R]], parts: Sequence[T]) -> list[R]:
    """`work(parts)`, with each rank taking its share. It gives one result for each part."""
    if not 1 < size <= len(parts):
        return work(parts)
    order(partial(_gathered, work, parts))
    shares = _gathered(work, parts)
    return [shares[index % size][index // size] for index in range(len(parts))]


def _gathered[T, R](work: Callable[[Sequence[T]], list[R]], parts: Sequence[T]) -> list[list[R]]:
    own = work(parts[rank::size])
    shares: list[list[R]] = [[] for _ in range(size)]
    with contact():
        dist.gather_object(own, None if rank else shares)
    return shares


def from_leader(value: Any) -> Any:
    """Tensors travel apart from the pickle, so that a model goes from device to device with no copy."""
    if size == 1:
        return value
    tensors: dict[int, Tensor] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return None
            tensors[id(x)] = x
            return id(x), tuple(x.shape), x.dtype, x.device.type, x.requires_grad

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, described: Any) -> Tensor:
            key, shape, dtype, device, trains = described
            if key not in tensors:  # or a tied weight would come apart
                tensors[key] = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device), trains)
            return tensors[key]

    buffer = io.BytesIO()
    Pickler(buffer).dump(None if rank else value)
    message = [buffer.getvalue()]
    with contact():
        dist.broadcast_object_list(message)
    value = Unpickler(io.BytesIO(message[0])).load() if rank else value
    with contact():
        for tensor in tensors.values():
            dist.broadcast(tensor.detach().contiguous(), 0)
    return value


@contextmanager
def contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or re.search("gloo|Connection", str(error))):
            raise
        raise Lost("another rank has stopped; the same command resumes, with any number of ranks") from error

"""Weights and any optimizer state after some steps. No random state is kept: a resumed run draws afresh."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from leakgauge import storage


def save(path: Path, optimizer: torch.optim.Optimizer, done: int) -> None:
    tensors = {"done": torch.tensor(done)}
    for index, weight in enumerate(optimizer.param_groups[0]["params"]):
        kept = {"weight": weight.detach(), **optimizer.state[weight]}
        tensors |= {f"{index}.{name}": tensor for name, tensor in kept.items()}
    path.parent.mkdir(exist_ok=True)
    storage.write_whole(path, lambda partial: save_file(tensors | {"digest": _digest(tensors)}, partial))


def restore(path: Path, optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of steps that are done. Too low a number would take steps that were not paid for."""
    try:
        tensors = load_file(path)
    except SafetensorError:
        tensors = {}
    if not torch.equal(tensors.pop("digest", torch.empty(0)), _digest(tensors)):
        raise storage.Damaged(f"{path} is damaged; delete it to train from the start, at no further charge")
    for index, weight in enumerate(optimizer.param_groups[0]["params"]):
        weight.data.copy_(tensors[f"{index}.weight"])
        names = ("step", "exp_avg", "exp_avg_sq") if isinstance(optimizer, torch.optim.Adam) else ()
        optimizer.state[weight] = {n: tensors[f"{index}.{n}"].to(weight.device, copy=True) for n in names}
    return int(tensors["done"])


def _digest(tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].cpu().contiguous().numpy().data)
    return torch.tensor(list(digest.digest()))

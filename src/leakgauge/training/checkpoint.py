"""Weights and any optimizer state after some steps. No random state is kept: a resumed run draws afresh."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from leakgauge import storage

State = dict[str, torch.Tensor]  # the optimizer's, for one weight


def save(path: Path, states: Sequence[State], done: int) -> None:
    """Each state holds its "weight" too."""
    tensors = {
        f"{index}.{name}": value for index, state in enumerate(states) for name, value in state.items()
    }
    tensors["done"] = torch.tensor(done)
    path.parent.mkdir(exist_ok=True)
    storage.write_whole(path, lambda partial: save_file(tensors | {"digest": _digest(tensors)}, partial))


def restore(path: Path, weights: Sequence[torch.Tensor]) -> tuple[int, list[State]]:
    """Returns the number of steps that are done. Too low a number would take steps that were not paid for."""
    try:
        tensors = load_file(path)
    except SafetensorError:
        tensors = {}
    if not torch.equal(tensors.pop("digest", torch.empty(0)), _digest(tensors)):
        raise storage.Damaged(f"{path} is damaged; delete it to train from the start, at no further charge")
    for index, weight in enumerate(weights):
        weight.data.copy_(tensors[f"{index}.weight"])
    names = ("step", "exp_avg", "exp_avg_sq") if "0.step" in tensors else ()
    return int(tensors["done"]), [
        {n: tensors[f"{index}.{n}"] for n in names} for index in range(len(weights))
    ]


def _digest(tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].cpu().contiguous().numpy().data)
    return torch.tensor(list(digest.digest()))

"""Weights and any optimizer state after some steps. No random state is kept: a resumed run draws afresh."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from leakgauge import store

_ADAM = ("step", "exp_avg", "exp_avg_sq")


def save(path: Path, optimizer: torch.optim.Optimizer, done: int) -> None:
    tensors = {"0.step": torch.tensor(done)}
    for index, weight in enumerate(optimizer.param_groups[0]["params"]):
        kept = {"weight": weight.detach(), **optimizer.state[weight]}
        tensors |= {f"{index}.{name}": tensor for name, tensor in kept.items()}
    path.parent.mkdir(exist_ok=True)
    store.write_whole(path, lambda partial: save_file(tensors, partial))


def restore(path: Path, optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of steps that are done."""
    tensors, names = load_file(path), _ADAM if isinstance(optimizer, torch.optim.Adam) else ()
    for index, weight in enumerate(optimizer.param_groups[0]["params"]):
        weight.data.copy_(tensors[f"{index}.weight"])
        optimizer.state[weight] = {
            name: tensors[f"{index}.{name}"].to(weight.device, copy=True) for name in names
        }
    return int(tensors["0.step"])

"""Weights and Adam's state after some steps. No random state is kept: a resumed run draws afresh."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from leakgauge import store

_STATE = ("step", "exp_avg", "exp_avg_sq")


def save(path: Path, optimizer: torch.optim.Adam) -> None:
    tensors = {}
    for index, weight in enumerate(optimizer.param_groups[0]["params"]):
        tensors[f"{index}.weight"] = weight.detach()
        tensors |= {f"{index}.{name}": optimizer.state[weight][name] for name in _STATE}
    path.parent.mkdir(exist_ok=True)
    store.write_whole(path, lambda partial: save_file(tensors, partial))


def restore(path: Path, optimizer: torch.optim.Adam) -> int:
    """Returns the number of steps that are done."""
    tensors = load_file(path)
    for index, weight in enumerate(optimizer.param_groups[0]["params"]):
        weight.data.copy_(tensors[f"{index}.weight"])
        optimizer.state[weight] = {
            name: tensors[f"{index}.{name}"].to(weight.device, copy=True) for name in _STATE
        }
    return int(tensors["0.step"])

"""The weights that train, sharded over the ranks by FSDP2. Frozen weights stay whole on each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

from leakgauge.distributed import ranks


class Shards:
    """From here on, each pass of the network gathers one block's weights at a time, on all ranks at once."""

    def __init__(self, network: Any, blocks: Sequence[torch.nn.Module]) -> None:
        self._mesh = init_device_mesh(network.device.type, (ranks.size,))
        frozen = {weight for weight in network.parameters() if not weight.requires_grad}
        groups: list[Any] = [*(b for b in blocks if any(w.requires_grad for w in b.parameters())), network]
        for group in groups:  # the head is used after the network's forward pass, so its group stays whole
            fully_shard(
                group, mesh=self._mesh, ignored_params=frozen, reshard_after_forward=group is not network
            )
        sharded = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        gathered: dict[str, Tensor] = {}
        for group in groups:
            group.unshard()
            gathered |= {n: w for n, w in network.named_parameters() if not isinstance(w, DTensor)}
            group.reshard()
        self._sharded: list[Any] = list(sharded.values())
        self.gathered: list[Tensor] = [gathered[name] for name in sharded]  # what the layers see in a pass
        self.own: list[Tensor] = [weight.detach().to_local() for weight in self._sharded]

    def summed(self, index: int, flat: Tensor) -> Tensor:
        """This rank's part of the sum over all ranks, for one weight."""
        return self._own_part(index, flat.view(self._sharded[index].shape), Partial("sum"))

    def part(self, index: int, whole: Tensor) -> Tensor:
        return self._own_part(index, whole, Replicate())

    def whole(self, index: int, part: Tensor) -> Tensor:
        like = self._sharded[index]
        spread = DTensor.from_local(part, self._mesh, like.placements, shape=like.shape, stride=like.stride())
        return spread.full_tensor().contiguous()

    def _own_part(self, index: int, tensor: Tensor, placement: Any) -> Tensor:
        spread = DTensor.from_local(tensor, self._mesh, [placement])
        return spread.redistribute(self._mesh, self._sharded[index].placements).to_local()

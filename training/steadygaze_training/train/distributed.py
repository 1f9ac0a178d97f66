"""Data-parallel training across the processes that `torchrun` started. A single process has the same interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn

from steadygaze.errors import DeviceError, SteadygazeError
from steadygaze.runtime.devices import DEVICE_CHOICE
from steadygaze_training.devices import torch_device


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def in_leader(self, work: Callable[[], None]) -> None:
        """Run `work` on rank 0 while the others wait. If it raises a `SteadygazeError`, every process raises it."""
        refusal: list[SteadygazeError | None] = [None]
        try:
            if self.leads:
                work()
        except SteadygazeError as error:
            refusal[0] = error
        if self.size > 1:
            distributed.broadcast_object_list(refusal)
        if refusal[0]:
            raise refusal[0]

    def parallel(self, module: nn.Module) -> nn.Module:
        if self.size == 1:
            return module
        # A static graph allows parameters that get no gradient, such as an imported network's old head.
        return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False, static_graph=True)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, with its mean over the processes."""
        if self.size > 1 and tensors:
            flat = nn.utils.parameters_to_vector(tensors)
            distributed.all_reduce(flat)
            for tensor, mean in zip(tensors, (flat / self.size).split([one.numel() for one in tensors]), strict=True):
                tensor.copy_(mean.view_as(tensor))

    def gather(self, part: Tensor) -> Tensor:
        """Every process's `part`, joined in the order of their ranks."""
        if self.size == 1:
            return part
        parts = [torch.empty_like(part) for _ in range(self.size)]
        distributed.all_gather(parts, part)
        return torch.cat(parts)


@contextmanager
def joined_processes() -> Iterator[Processes]:
    device = torch_device()
    if DEVICE_CHOICE.get() == "cuda" and device.type != "cuda":
        raise DeviceError("PyTorch finds no working GPU; use --device cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield Processes(device)
        return
    # The timeout is long because the other ranks wait while rank 0 decodes the data set, which can take hours.
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=12))
    try:
        yield Processes(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()

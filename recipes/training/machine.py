"""Where and how a model computes: device, precision, memory format, and torchrun's other processes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from growkit.recipes.checksums import checksum
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import ConfigError, RunError
from growkit.recipes.scenarios.tasks import Split
from torch import nn

from growkit.sources import devices

# A training set stays on the device if it takes at most this share of the free memory there.
_RESIDENT_SHARE = 0.25


@dataclass(frozen=True)
class Machine:
    device: torch.device
    bfloat16: bool = False
    layout: torch.memory_format = torch.contiguous_format
    rank: int = 0
    world: int = 1

    def autocast(self) -> AbstractContextManager[None]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False)

    def place(self, split: Split) -> Split:
        if (
            self.device.type == "cuda"
            and split.images.nbytes > _RESIDENT_SHARE * torch.cuda.mem_get_info()[0]
        ):
            return split
        return Split(split.images.to(self.device), split.labels.to(self.device))

    def wrap(self, model: nn.Module) -> nn.Module:
        return model if self.world == 1 else nn.parallel.DistributedDataParallel(model)

    def mean(self, tensor: torch.Tensor) -> float:
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor.item() / self.world

    def barrier(self) -> None:
        if self.world > 1:
            dist.barrier()

    def share(self, tensors: Iterable[torch.Tensor]) -> None:
        """Every process takes the first one's values."""
        for tensor in tensors if self.world > 1 else ():
            dist.broadcast(tensor, 0)

    def check_same(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.world == 1:
            return
        extremes = torch.tensor([1, -1], device=self.device) * checksum(tensors)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.sum():
            raise RunError("the processes' weights have drifted apart; the last checkpoint is kept")


def device_named(name: str) -> torch.device:
    return devices.device_named(name, ConfigError)


@contextmanager
def machine_for(config: Config) -> Iterator[Machine]:
    """Set up the device and the processes, and put torch's settings and random state back afterwards."""
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    device, world = device_named(config.device), int(os.environ.get("WORLD_SIZE", 1))
    if config.batch_size % world:
        raise ConfigError(
            f"batch_size {config.batch_size} can't be shared evenly by {world} processes; "
            "make it a multiple of their number"
        )
    if config.capture and world > 1:
        raise ConfigError("capture is for one process")
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        if config.deterministic:
            torch.use_deterministic_algorithms(True)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not config.deterministic
        if world > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield Machine(device, config.bf16, rank=dist.get_rank() if world > 1 else 0, world=world)

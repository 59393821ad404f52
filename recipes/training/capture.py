"""Replay a training step as a CUDA graph, which costs one launch instead of hundreds."""

from collections.abc import Callable
from functools import cache

import torch

TrainingStep = Callable[[torch.Tensor, torch.Tensor], None]
# These steps run eagerly first: they make the optimizer's state, and let cuDNN choose its kernels.
_EAGER_STEPS = 3


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream for warm-up and capture: cuBLAS sets up a workspace for each that it meets."""
    return torch.cuda.Stream(device)


class CapturedStep:
    """A training step that is recorded once and then replayed.

    Make one for each epoch: growth and the end of a task replace the tensors that a graph points to. On the
    CPU there is no graph, and the step is called again on the same fixed buffers.
    """

    def __init__(self, step: TrainingStep, after_replay: Callable[[], None], device: torch.device) -> None:
        self.step, self.after_replay, self.device = step, after_replay, device
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        if not self.calls:
            self.buffers = [torch.empty_like(tensor, device=self.device) for tensor in (images, labels)]
        for buffer, tensor in zip(self.buffers, (images, labels), strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self.calls += 1
        if self.device.type != "cuda":
            self.step(*self.buffers)
        elif self.calls <= _EAGER_STEPS:
            self._step_aside()
        else:
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=_side_stream(self.device)):
                    self.step(*self.buffers)
            self.graph.replay()
            self.after_replay()

    def _step_aside(self) -> None:
        """Take a step on the side stream, as torch asks of the steps before a capture."""
        main, side = torch.cuda.current_stream(), _side_stream(self.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            self.step(*self.buffers)
        main.wait_stream(side)

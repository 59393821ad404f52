"""Compare models on their old tokens alone, and measure the probability that the new ones take."""

import copy
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.trace.containers import output_tensors
from growkit.trace.operations import operation_name
from growkit.trace.paths import Path
from growkit.trace.restore import restoring
from growkit.trace.tensors import named_tensors, swap_tensors
from growkit.verify.precision import raised
from growkit.verify.reference import Reference, run

_ACROSS_TOKENS = ("softmax", "log_softmax", "logsumexp", "cross_entropy")


class _WithoutNewTokens(TorchFunctionMode):
    """Keeps the new `ids` out of each softmax over one of these `sizes`, and notes what they would take."""

    def __init__(self, ids: range, sizes: Collection[int]) -> None:
        super().__init__()
        self.ids, self.sizes, self.taken = ids, sizes, list[torch.Tensor]()

    def _is_new(self, logits: torch.Tensor, axis: int) -> torch.Tensor:
        places = torch.arange(logits.shape[axis], device=logits.device)
        return (places >= self.ids.start) & (places < self.ids.stop)

    def _note(self, logits: torch.Tensor, axis: int) -> None:
        if logits.shape[axis] > self.ids.start:
            self.taken.append(
                logits.movedim(axis, -1).softmax(-1)[..., self._is_new(logits, axis)].sum(-1).flatten()
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name in _ACROSS_TOKENS and args and args[0].ndim:
            logits, axis = args[0], kwargs.get("dim", args[1] if len(args) > 1 else None)
            if name == "cross_entropy":
                axis, kwargs = min(1, logits.ndim - 1), kwargs | {"label_smoothing": 0.0}
            if isinstance(axis, int) and logits.shape[axis] in self.sizes:
                self._note(logits, axis)
                args = (
                    logits.index_fill(axis, self._is_new(logits, axis).nonzero()[:, 0], -math.inf),
                    *args[1:],
                )
        return func(*args, **kwargs)

    def old_parts(self, result: Any) -> list[torch.Tensor]:
        """The outputs without the new tokens' entries."""
        outputs, has_softmax = list(output_tensors(result)), bool(self.taken)
        for place, output in enumerate(outputs):
            axes = [axis for axis, size in enumerate(output.shape) if size in self.sizes]
            if axes and output.is_floating_point():
                if not has_softmax:
                    self._note(output, axes[-1])
                outputs[place] = output.movedim(axes[-1], -1)[..., ~self._is_new(output, axes[-1])]
        return outputs


@dataclass(frozen=True, eq=False)
class _OldTokensPath(Path):
    ids: range = range(0)
    sizes: Collection[int] = ()
    # At each position of the latest call, the probability of the new tokens.
    taken: list[torch.Tensor] = field(default_factory=list)

    def call(self, model: nn.Module, mode: Any = None) -> Any:
        with _WithoutNewTokens(self.ids, self.sizes) as guard:
            result = super().call(model, mode)
        outputs = guard.old_parts(result)
        self.taken[:] = guard.taken
        return outputs


def on_old_tokens(reference: Reference, model: nn.Module, ids: range, sizes: Collection[int]) -> Reference:
    """Return the reference of the original `model` with the new `ids` left out of inputs and outputs.

    `sizes` are the numbers of logits before the growth and after it.
    """

    def without_new_ids(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in (torch.int64, torch.int32):
            return tensor
        return torch.where((tensor >= ids.start) & (tensor < ids.stop), tensor % ids.start, tensor)

    if isinstance(earlier := reference.cases[0].path, _OldTokensPath):
        ids = range(min(ids.start, earlier.ids.start), max(ids.stop, earlier.ids.stop))
        sizes = {*sizes, *earlier.sizes}
    narrowed = copy.copy(reference)
    narrowed.cases = []
    with restoring(model):
        swap_tensors(model, {n: raised(t) for n, t in named_tensors(model).items() if raised(t) is not t})
        for case in reference.cases:
            path = replace(_OldTokensPath(**vars(case.path.map(without_new_ids))), ids=ids, sizes=sizes)
            narrowed.cases.append(case._replace(path=path, outputs=run(model, path)))
    return narrowed


def probability_taken(reference: Reference) -> float | None:
    """The new tokens' mean probability on the example, in the latest model that was compared with it."""
    given = [case.path for case in reference.cases if case.traced is not None] or [reference.cases[0].path]
    taken = [part for part in getattr(given[0], "taken", ()) if part.numel()]
    return float(torch.cat(taken).nanmean()) if taken else None

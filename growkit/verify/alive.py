"""Check that blocks are read: that a gradient from the model's outputs could reach them.

No backward pass runs. The blocks' results are marked in autograd's graph, which keeps no tensors here, and
the marks are looked for behind the outputs. So it takes one forward pass, and little memory.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.errors import Attempt
from growkit.torch_private import is_in_custom_function
from growkit.trace.containers import output_tensors
from growkit.trace.paths import Path, PathKind
from growkit.trace.restore import restoring

# For each block, tensors through which its result passes.
Watched = Mapping[str, Sequence[torch.Tensor]]


class _Marker(TorchFunctionMode):
    """Adds a block's mark, a zero that needs a gradient, to each result of one of its watched tensors."""

    def __init__(self, watched: Watched) -> None:
        super().__init__()
        self.blocks = {id(tensor): block for block, tensors in watched.items() for tensor in tensors}
        self.marks = {block: torch.zeros((), requires_grad=True) for block in watched}
        self.called: set[str] = set()
        # Blocks inside a custom autograd function, such as a checkpoint, which makes their gradients itself.
        self.recomputed: set[str] = set()
        self.has_gradients = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = (*args, *kwargs.values()) if kwargs else args
        keys = [id(item) for arg in given for item in (arg if type(arg) in (list, tuple) else (arg,))]
        if not _is_float(result) and not (type(result) is tuple and any(map(_is_float, result))):
            return result
        is_recorded = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        self.has_gradients |= is_recorded
        for block in {self.blocks[key] for key in keys if key in self.blocks}:
            self.called.add(block)
            if is_recorded:
                result = _marked(result, self.marks[block])
            elif is_in_custom_function():
                self.recomputed.add(block)
        return result

    def read(self, outputs: list[torch.Tensor]) -> set[str]:
        """The blocks whose marks lie behind the outputs. Of code that has no gradients, all that it calls."""
        if not self.has_gradients or not any(map(_is_float, outputs)):
            return self.called
        waiting = [tensor.grad_fn for tensor in outputs if tensor.grad_fn]
        seen = set(waiting)
        while waiting:
            behind = {node for node, _ in waiting.pop().next_functions if node} - seen
            seen |= behind
            waiting += behind
        leaves = {id(getattr(node, "variable", None)) for node in seen}
        return self.recomputed | {block for block, mark in self.marks.items() if id(mark) in leaves}


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _marked(result: Any, mark: torch.Tensor) -> Any:
    if type(result) is tuple:
        return tuple(_marked(item, mark) for item in result)
    # An expert that gets no token has an empty result.
    return result + mark.to(result.dtype) if _is_float(result) and result.numel() else result


def _drop(_: Any) -> Any:
    return None


def _follow_gradients(model: nn.Module, path: Path, watched: Watched) -> tuple[set[str], set[str]]:
    """Return the blocks that are read on one path, and those that are called."""
    marker, own = _Marker(watched), path.cloned()
    with restoring(model), Attempt("running with gradients"):
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_drop, _drop):
            outputs = list(output_tensors(own.call(model, marker)))
        return marker.read(outputs), marker.called
    # Some code runs only without gradients, or needs the tensors that were dropped.
    with restoring(model):
        path.cloned().call(model, marker := _Marker(watched))
    return marker.called, marker.called


def unread_blocks(model: nn.Module, paths: Iterable[Path], watched: Watched) -> dict[str, bool]:
    """Return the blocks that no output depends on, on any of the paths, each with whether it is called."""
    unread = dict.fromkeys(watched, False)
    for path in paths:
        if unread and path.kind not in (PathKind.LAYER, PathKind.INNER):
            read, called = _follow_gradients(model, path, {block: watched[block] for block in unread})
            unread = {block: was or block in called for block, was in unread.items() if block not in read}
    return unread

"""Locate and force branches on a tensor's value, such as `if x.mean() > 0`."""

import inspect
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

# The functions and instructions that lead from a module's `forward` to a branch.
Site = tuple[tuple[str, int], ...]
_CALLERS_OF_FORWARD = ("torch.nn.modules.module", "growkit.trace.example")


class Branch(NamedTuple):
    """One outcome of a branch. All blocks of a class share its site, so new blocks don't move it."""

    site: Site
    outcome: bool
    # Which of the visits to the site is meant, or None for all.
    visit: int | None = None


def current_site() -> Site:
    """Return the place in the model's code that is asking for a tensor's truth value."""
    site, frame = [], inspect.currentframe()
    while frame and (home := frame.f_globals.get("__name__", "")) not in _CALLERS_OF_FORWARD:
        if home.partition(".")[0] not in ("torch", "growkit"):
            site.append((frame.f_code.co_qualname, frame.f_lasti))
        frame = frame.f_back
    return tuple(site)


class ForcedBranch(TorchFunctionMode):
    """Makes a branch go one way, whatever its tensor holds."""

    def __init__(self, branch: Branch) -> None:
        super().__init__()
        self.branch, self.visits = branch, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.__bool__ and current_site() == self.branch.site:
            self.visits += 1
            return self.branch.outcome if self.branch.visit in (None, self.visits - 1) else result
        return result

"""What the planner is asked for: which groups widen, how far, and how their new entries start."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Widening:
    """The fields without a comment are the options of `growkit.Widen`."""

    channels: int | None = None
    ratio: float | None = None
    parameters: int | None = None
    multiple_of: int = 1
    outputs: int = 0
    inputs: int = 0
    init: str = "preserve"
    seed: int = 0
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    native: bool = True
    # Tensors whose old values may not be rewritten.
    protect: tuple[str, ...] = ()
    # Hold a group rather than change any norm's eps, even one that a config states.
    keeps_eps: bool = False
    # A total of parameters becomes a ratio whose widths are rounded down.
    rounds_down: bool = False

    @property
    def widens_hidden(self) -> bool:
        return (self.channels, self.ratio, self.parameters) != (None, None, None)

    @property
    def is_exact(self) -> bool:
        return self.init != "random"

    def wanted(self, width: int) -> int:
        """The channels to add to a group of this width, before any rounding."""
        if self.ratio is not None:
            amount = round(width * (self.ratio - 1), 6)
            return math.floor(amount) if self.rounds_down else max(1, math.ceil(amount))
        return self.channels or 0

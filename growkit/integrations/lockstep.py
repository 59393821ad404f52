"""Keep the ranks of a device mesh at the same point of a computation, or have all of them give up."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import distributed

from growkit.errors import GrowkitError, first_line


class Lockstep:
    """Before each collective the ranks `meet`, and compare what they are about to do.

    Otherwise one that fails alone, for lack of memory say, would leave the others waiting.
    """

    def __init__(self, mesh: Any) -> None:
        self.groups, self.device, self.is_broken = mesh.get_all_groups(), mesh.device_type, False

    def meet(self, purpose: str) -> None:
        """Raise, now and from now on, unless every rank has come for the same purpose."""
        if not self.is_broken:
            code = zlib.crc32(purpose.encode())
            extremes = torch.tensor([code, -code], device=self.device)
            for group in self.groups:
                distributed.all_reduce(extremes, distributed.ReduceOp.MAX, group)
            self.is_broken = extremes.tolist() != [code, -code]
        if self.is_broken:
            raise GrowkitError(
                "the ranks went different ways, so all have stopped and nothing has changed; make the same "
                "call on each, or see the error of the rank that failed"
            )

    @contextmanager
    def together(self) -> Iterator[None]:
        """The block succeeds on every rank or on none."""
        try:
            yield
        except Exception as error:
            if self.is_broken:
                self.meet("")  # Raises in place of whatever error the break has led to.
            with suppress(GrowkitError):
                self.meet(first_line(error))
            raise
        self.meet("done")

    def first_ranks(self, value: Any) -> Any:
        """The value that the first rank has. Its tensors have to be on the CPU."""
        box = [value]
        for group in self.groups:
            distributed.broadcast_object_list(box, group=group, group_src=0)
        return box[0]

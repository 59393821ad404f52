"""`deepen`."""

from collections.abc import Sequence
from typing import Any

from growkit.pipeline.growth import Model, commit, prepare
from growkit.plan.request import Request
from growkit.trace.example import Examples


def deepen(
    model: Model,
    example_inputs: Any,
    blocks: int | None = None,
    *,
    where: str | Sequence[str] = "even",
    init: str = "preserve",
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    strict: bool = False,
    inplace: bool = False,
    optimizer: Any = None,
) -> Model:
    """Return a copy of the model with more blocks: the same class, computing the same function.

    Args:
        example_inputs: As for `expand`.
        blocks: How many to add. With the names of blocks for `where`, one after each by default.
        where: "even", "end", "stages" (that many at the end of each block list), or blocks to insert after.
        init: "preserve" for copies that start as the identity, or "copy" for plain ones, not exact.
        only: Glob patterns of the blocks or block lists that may be repeated.
        skip: Glob patterns of those that may not.
        strict: Raise if a block's copy fails verification, instead of choosing another.
        inplace: Change the model itself.
        optimizer: Is switched to the grown model's parameters, and gets the new ones. Or a list of them.

    Raises:
        GrowkitError: The growth is refused, and nothing has changed.
    """
    request = Request(
        strategy="blocks",
        init=init,
        only=only,
        skip=skip,
        blocks=blocks,
        where=where,
        example=Examples.of(example_inputs),
        strict=strict,
        inplace=inplace,
        lazy=inplace,
        optimizer=optimizer,
    )
    return commit(model, prepare(model, request))

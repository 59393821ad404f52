"""Deepening: new blocks in a model's block lists, as copies of their neighbours."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from growkit.errors import NothingToGrowError, RequestError, VerificationError, some
from growkit.limits import MAX_LAYERS
from growkit.options import Flag, Texts, Whole
from growkit.plan.blocks import Block, find_blocks, usual_blocks
from growkit.plan.idle_layers import unseen_layers
from growkit.plan.places import PLACES
from growkit.steps._deepen_search import PlaceSearch
from growkit.steps._deepen_stages import prove_stages
from growkit.steps._step import Only, Skip, Step, Strict
from growkit.steps._trial import Proof, Trial
from growkit.trace.graph import Trace


class Deepen(Step):
    """Add blocks to the model's lists of blocks. Each is a copy of a neighbour that starts as the identity.

    Args:
        blocks: How many to add. With the names of blocks for `where`, one after each by default.
        where: "even", "end", "stages" (that many at the end of each block list), or blocks to insert after.
        init: "preserve" for copies that start as the identity, or "copy" for plain ones, not exact.
        only: Glob patterns of the blocks or block lists that may be repeated.
        skip: Glob patterns of those that may not.
        strict: Raise if a block's copy fails verification, instead of choosing another.
    """

    kind = "deepen"
    amounts = ("blocks", "where")
    # Before widening, so that a total of parameters counts the new blocks.
    order = 20

    blocks: Annotated[
        Annotated[Whole, Field(ge=1, le=MAX_LAYERS)] | None,
        Field(description="Blocks to add, before any widening."),
    ] = None
    where: Annotated[
        Texts,
        Flag("PLACE"),
        Field(min_length=1, description="even (the default), end, stages, or the name of a block to follow."),
    ] = ("even",)
    init: Annotated[
        Literal["preserve", "copy"],
        Field(description="How new weights start (preserve). copy stacks blocks, and is not exact."),
    ] = "preserve"
    only: Only = ()
    skip: Skip = ()
    strict: Strict = False

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.blocks is None and self.where[0] in PLACES:
            raise RequestError("say how many blocks to add: blocks=, or --blocks")
        return self

    @property
    def is_exact(self) -> bool:
        return self.init == "preserve"

    def repeatable(self, trace: Trace) -> list[Block]:
        """The blocks that this step may copy, each with the values that make a copy return its input."""
        return usual_blocks(find_blocks(trace, self.only, self.skip, self.is_exact))

    def prove(self, trial: Trial) -> Proof:
        """Choose the blocks to copy. Those whose copies are not exact, or are not read, are passed over."""
        for towers in trial.trace.idle_towers:
            raise towers.refusal()
        is_named = self.where[0] not in PLACES
        is_everywhere = self.where[0] in ("even", "stages") and not (self.only or self.skip)
        if is_everywhere and self.is_exact and (proof := prove_stages(trial, self.blocks or 1)):
            return proof
        blocks = self._candidates(trial)
        search = PlaceSearch(trial, blocks, self.blocks, self.where, self.is_exact)
        if proof := search.prove(may_move=not (self.strict or is_named)):
            trial.notes += [f"passed over {some(paths)}: {why}" for why, paths in search.passed_over.items()]
            return proof
        if self.strict or is_named:
            other = PlaceSearch(trial, blocks, self.blocks or len(self.where), ("even",), self.is_exact)
            if other.prove(may_move=True):
                raise VerificationError(
                    f"new blocks at these places fail: {search.failure}; other places pass, and growkit "
                    f"finds them with blocks={other.count} and no {'where' if is_named else 'strict'}="
                    + " or strict="
                    * (is_named and self.strict)
                )
        raise NothingToGrowError(f"no block can be repeated: {search.failure}")

    def _candidates(self, trial: Trial) -> list[Block]:
        """Find the blocks to choose from. One that has a layer whose use is unknown can't be made exact."""
        blocks = find_blocks(
            trial.trace, self.only, self.skip, self.is_exact, named=self.where, reads_weights=True
        )
        unseen = unseen_layers(trial.trace, blocks) if self.is_exact else {}
        if not unseen:
            return blocks
        named = [layer for block, layer in unseen.items() if block.path in self.where]
        layer = next(iter(named or unseen.values()))
        why = f"no example reaches {layer}, so what its copy would add is unknown"
        if named or len(unseen) == len(blocks):
            is_module = layer in dict(trial.trace.modules)
            way_out = f", or Example(its_input, method={layer!r}) if the model never does" * is_module
            raise NothingToGrowError(f"{why}; add a growkit.Example that runs it{way_out}")
        trial.notes.append(f"passed over {some([block.path for block in unseen])}: {why}")
        return [block for block in blocks if block not in unseen]

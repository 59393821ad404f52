"""The plan that adds experts to the mixtures that a model has."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from growkit.apply.copying import PartCopier
from growkit.apply.derived import derive
from growkit.apply.tensors import seeded
from growkit.errors import RequestError
from growkit.limits import MAX_EXPERTS
from growkit.plan.change import Change
from growkit.plan.derived import Derived, Piece
from growkit.plan.feed_forward import Size
from growkit.plan.mixtures import Mixture, counting_attributes
from growkit.steps._plan import Attributes, Plan
from growkit.steps._trial import Trial
from growkit.trace.attributes import join
from growkit.trace.tensors import named_tensors, swap_tensors

# The share by which the last weights of two copies of an expert differ from the original's.
_PARTING = 2**-5


class MoreExpertsPlan(Plan):
    """Each new expert is a copy of an old one, and follows the old ones of its group.

    If top-k grows with the experts, copies share a row of the router and are chosen together. Otherwise
    the selection bias keeps the new ones out.
    """

    kind = "more-experts"

    found: tuple[Mixture, ...]
    experts: Annotated[Size, Field(le=MAX_EXPERTS)]
    top_k: Size
    attributes: Attributes
    # For each selection bias, by how much the new experts' is below their sources'.
    gaps: dict[str, float]
    seed: int = 0

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if not all(
            mixture.count < self.experts and _keeps_function(mixture, self.experts, self.top_k)
            for mixture in self.found
        ):
            raise ValueError("these numbers of experts make no sense")
        return self

    @classmethod
    def of(
        cls, trial: Trial, mixtures: Sequence[Mixture], experts: int, top_k: int | None, seed: int
    ) -> Self:
        """Plan it, or refuse numbers that can't be exact. Without `top_k`, it is the least that is."""
        first, attributes, gaps = mixtures[0], {}, {}
        top_k = top_k or (first.top_k if first.selection_bias else first.top_k * experts // first.count)
        for mixture in mixtures:
            if experts <= mixture.count or not _keeps_function(mixture, experts, top_k):
                raise RequestError(
                    f"{mixture.path} has {mixture.count} experts with top-{mixture.top_k}, and can't grow "
                    f"exactly to {experts} with top-{top_k}; {_exact_options(mixture, experts)}"
                )
            for path, is_top_k in counting_attributes(trial.trace, mixture):
                attributes[path] = (mixture.top_k, top_k) if is_top_k else (mixture.count, experts)
            if mixture.selection_bias and top_k == mixture.top_k:
                gaps[mixture.selection_bias] = _closing_gap(trial.stored[mixture.selection_bias].detach())
        attributes = {path: (old, new) for path, (old, new) in attributes.items() if old != new}
        return cls(
            found=tuple(mixtures), experts=experts, top_k=top_k, attributes=attributes, gaps=gaps, seed=seed
        )

    def _places(self, mixture: Mixture) -> list[tuple[int, int]]:
        """For each expert, the old one that it is a copy of, and which copy. The old one is copy 0."""
        old, new = mixture.count // mixture.groups, self.experts // mixture.groups
        return [(group * old + i % old, i // old) for group in range(mixture.groups) for i in range(new)]

    def _parting(self, mixture: Mixture, source: int, copy: int) -> partial[torch.Tensor] | None:
        """Copies that are always chosen together would get the same gradients for ever. So pairs of them
        move apart by opposite amounts, which leaves their sum.
        """
        pair, side = divmod(copy - self.experts // mixture.count % 2, 2)
        if self.top_k == mixture.top_k or pair < 0:
            return None
        return partial(_parted, key=(self.seed, mixture.output, mixture.path, source, pair), side=side)

    def _stacked(self, mixture: Mixture, name: str) -> Derived:
        shape = mixture.tensors[name]
        axis, pieces = shape.index(mixture.count), []
        for place, (source, copy) in enumerate(self._places(mixture)):
            vary = self._parting(mixture, source, copy) if name == mixture.output else None
            if copy and name == mixture.router and self.top_k == mixture.top_k:
                vary = partial(_turned, key=(self.seed, name, place))
            elif copy and name in self.gaps:
                vary = partial(torch.sub, other=self.gaps[name])
            pieces.append(Piece(name, shape, axis, source, source + 1, vary=vary))
        old, new = mixture.count // mixture.groups, self.experts // mixture.groups
        slabs = tuple((axis, start + old, start + new) for start in range(0, self.experts, new))
        grown = tuple(self.experts if index == axis else size for index, size in enumerate(shape))
        return Derived(grown, tuple(pieces), slabs)

    def record(self) -> Change:
        derived, added = dict[str, Derived](), dict[str, str | None]()
        for mixture in self.found:
            derived |= {name: self._stacked(mixture, name) for name in mixture.tensors}
            for place, (source, copy) in enumerate(self._places(mixture) if mixture.modules else ()):
                new, old = (join(mixture.modules or "", str(number)) for number in (place, source))
                added |= {new: old} if copy else {}
                vary = self._parting(mixture, source, copy)
                piece = Piece(f"{old}.{mixture.output}", mixture.output_shape, vary=vary)
                derived[f"{new}.{mixture.output}"] = Derived(
                    piece.shape, (piece,), ((0, 0, piece.shape[0]),) * bool(copy)
                )
        return Change(attributes=self.attributes, derived=derived, added=added)

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        super().install(model, tensors)
        copier = PartCopier(model)
        for path, source in self.change.added.items():
            parent, _, name = path.rpartition(".")
            expert = copier.copy(model.get_submodule(str(source))).requires_grad_()
            model.get_submodule(parent).add_module(name, expert)
        old = named_tensors(model)
        swap_tensors(model, {name: derive(derived, old) for name, derived in self.change.derived.items()})

    def mixtures(self, grown: nn.Module) -> list[Mixture]:
        return [each.model_copy(update={"count": self.experts, "top_k": self.top_k}) for each in self.found]

    def describe(self, layers: Sequence[str]) -> str:
        first = self.found[0]
        return (
            f"Grew {len(self.found)} mixture(s) from {first.count} experts with top-{first.top_k} "
            f"to {self.experts} with top-{self.top_k}"
        )


def _keeps_function(mixture: Mixture, experts: int, top_k: int) -> bool:
    if mixture.modules and mixture.groups > 1:
        return False
    if top_k == mixture.top_k:
        return mixture.selection_bias is not None and not experts % mixture.groups
    return not experts % mixture.count and top_k == mixture.top_k * experts // mixture.count


def _exact_options(mixture: Mixture, wanted: int) -> str:
    if mixture.selection_bias:
        number = f"multiple of {mixture.groups}" if mixture.groups > 1 else "number"
        return f"any larger {number} is exact with top_k={mixture.top_k}"
    times = max(2, round(wanted / mixture.count))
    experts, top_k = times * mixture.count, times * mixture.top_k
    return f"top-k has to grow with the experts, as in {experts} with top_k={top_k}"


def _parted(weights: torch.Tensor, key: object, side: int) -> torch.Tensor:
    """Both sides are whole multiples of each weight's last digit, in bfloat16 too, so their sum is exact."""
    signs = (
        torch.randint(2, weights.shape, generator=seeded(key), dtype=torch.int8).to(weights.device) * 2 - 1
    )
    return weights + (weights * (1 + _PARTING) - weights) * (-signs if side else signs)


def _turned(row: torch.Tensor, key: object) -> torch.Tensor:
    """A router's row that is like its source's, and will choose somewhat other tokens."""
    noise = torch.randn(row.shape, generator=seeded(key)).to(row)
    return 0.8 * row + 0.6 * noise * row.float().square().mean().sqrt().to(row)


def _closing_gap(bias: torch.Tensor) -> float:
    """What puts any expert below all others, whatever their scores between zero and one, and rounding."""
    return float(bias.max() - bias.min() + 1 + (1 + bias.abs().max()) / 32)

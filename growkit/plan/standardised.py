"""Weights whose rows are brought to a mean of zero and a variance of one before they are used."""

from growkit.couple.layout import Dim, contains
from growkit.couple.values import Leaf, Mix, Mixing, Role

_MOMENTS = (Mixing.MEAN, Mixing.VARIANCE, Mixing.MOMENTS, Mixing.LAYER_NORM)


def standardised_weight(mix: Mix, dim: Dim) -> Leaf | None:
    """The weight, if `mix` takes a statistic of its rows and `dim` is among its input channels."""
    leaf = mix.ports[0].value.leaf
    is_weight = leaf and mix.kind in _MOMENTS and leaf.role is Role.DENSE and len(leaf.axes) > 1
    return leaf if leaf and is_weight and 1 in leaf.summed_axes and contains(leaf.axes[1], dim) else None


def copied_span(size: int, added: int) -> int:
    """The most old channels that `added` new ones can copy equally often, and at least twice; or 0."""
    return next((span for span in range(min(size, added // 2), 0, -1) if added % span == 0), 0)

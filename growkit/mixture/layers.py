"""Layers that take the place of the linear layers of a feed-forward branch, and make it a mixture.

The branch's own code stays, wherever it stands. Its first layer sends each token to `top_k` experts, and
returns that many times the rows, sorted by expert. The activation runs on those. The last layer sums each
token's rows by the router's weights.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from growkit.mixture.grouped import grouped_linear


class Router(nn.Module):
    """Chooses `top_k` experts for each token, with weights that sum to one."""

    def __init__(self, weight: Tensor, top_k: int) -> None:
        super().__init__()
        self.weight, self.top_k = nn.Parameter(weight), top_k
        # The logits and the tokens for each expert of the latest call, for the balancing loss.
        self._growkit_latest: tuple[Tensor, Tensor] | None = None

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's weights and experts, and the number of tokens for each expert."""
        # In 16 bits, one token in a hundred would find two experts tied.
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(tokens.device.type, enabled=False):
            logits = nn.functional.linear(tokens.to(dtype), self.weight.to(dtype))
        best, experts = logits.topk(self.top_k)
        if self.top_k > 1:
            weights = best.softmax(-1)
        else:
            # The weight is one, and has the gradient of the logarithm of the expert's probability.
            probability = logits.softmax(-1).gather(-1, experts)
            weights = probability / probability.detach()
        chosen = experts.flatten()
        counts = chosen.new_zeros(logits.shape[-1]).index_add_(0, chosen, torch.ones_like(chosen))
        self._growkit_latest = logits, counts
        return weights, experts, counts

    def imbalance(self) -> Tensor | None:
        """Return the balancing loss of the latest call, if there was one."""
        if self._growkit_latest is None:
            return None
        logits, counts = self._growkit_latest
        return len(counts) * (logits.softmax(-1).mean(0) * counts).sum() / counts.sum()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_growkit_latest": None}

    def extra_repr(self) -> str:
        return f"experts={len(self.weight)}, top_k={self.top_k}"


class _Routing(NamedTuple):
    # Each token once for each of its experts, sorted by expert.
    rows: Tensor
    # On the CPU, so that a GPU is waited for once in a branch.
    counts: Tensor
    # Where among the rows each token's first expert is, its second, and so on.
    places: Tensor
    weights: Tensor
    # The axes of the branch's input, less the channels.
    shape: tuple[int, ...]
    # For a nested tensor, the tokens of each sequence.
    lengths: list[int] | None


# What the first layer of a branch hands to the others. Several threads may be calling one model.
_underway = threading.local()


class ExpertLinear(nn.Module):
    """A linear layer, or a pointwise convolution, with a weight and a bias for each expert.

    Args:
        axis: Where the channels are, counted from the end.
        router: Only the first layer of a branch has one.
        is_last: The layer ends its branch.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, axis: int, router: Router | None, is_last: bool) -> None:
        super().__init__()
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        self.axis, self.router, self.is_last = axis, router, is_last

    @property
    def in_features(self) -> int:
        return self.weight.shape[2]

    @property
    def out_features(self) -> int:
        return self.weight.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        if self.router is not None:
            _underway.routing = self._route(x, self.router)
        routing: _Routing | None = getattr(_underway, "routing", None)
        if routing is None:
            raise RuntimeError("the layers of a mixture run only together, from the one that has the router")
        if not self.is_last:
            hidden = self._linear(routing.rows, routing.counts)
            first, *others = routing.shape or (1,)
            return hidden.unflatten(0, (first * routing.weights.shape[1], *others)).movedim(-1, self.axis)
        _underway.routing = None
        rows = self._linear(x.movedim(self.axis, -1).flatten(0, -2), routing.counts)
        by_token = rows.index_select(0, routing.places).unflatten(0, routing.weights.shape)
        result = (by_token * routing.weights.unsqueeze(-1)).sum(1).to(rows.dtype)
        if routing.lengths is not None:
            return torch.nested.as_nested_tensor(list(result.split(routing.lengths)))
        return result.view(*routing.shape, rows.shape[-1]).movedim(-1, self.axis)

    def _route(self, x: Tensor, router: Router) -> _Routing:
        # torch's TransformerEncoder packs a padded batch into a nested tensor.
        lengths = [len(sequence) for sequence in x.unbind()] if x.is_nested else None
        x = torch.cat(x.unbind()) if x.is_nested else x.movedim(self.axis, -1)
        tokens = x.reshape(-1, x.shape[-1])
        weights, experts, counts = router(tokens)
        order = experts.flatten().argsort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        rows = tokens.index_select(0, order // experts.shape[1])
        return _Routing(rows, counts.cpu(), places, weights, tuple(x.shape[:-1]), lengths)

    def _linear(self, rows: Tensor, counts: Tensor) -> Tensor:
        device, dtype = rows.device.type, self.weight.dtype
        if torch.is_autocast_enabled(device) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        bias = None if self.bias is None else self.bias.to(dtype)
        return grouped_linear(rows.to(dtype), self.weight.to(dtype), bias, counts)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"experts={len(self.weight)}, {sizes}, bias={self.bias is not None}"

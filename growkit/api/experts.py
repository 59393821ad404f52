"""`balancing_loss` and `admit_experts`: what training a mixture of experts needs."""

import torch
from torch import nn

from growkit.api.freezing import new_entries
from growkit.errors import RequestError
from growkit.mixture.layers import Router
from growkit.pipeline.analysis import core_of


def balancing_loss(model: nn.Module) -> torch.Tensor:
    """Return how unevenly the latest forward pass spread its tokens over the experts of growkit's layers.

    It is 1 for an even spread. Add about 0.01 times it to the loss. Each mixture contributes the number of
    experts times the sum of their shares of the choices, each weighted by its mean probability.
    """
    routers = [module for module in model.modules() if isinstance(module, Router)]
    if not routers:
        raise RequestError(
            "this model has none of growkit's mixture layers; a transformers mixture class adds its own "
            "balancing loss if config.output_router_logits is set"
        )
    losses = [loss for router in routers if (loss := router.imbalance()) is not None]
    if not losses:
        raise RequestError("run the model first: the balancing loss is that of its latest forward pass")
    total = torch.stack([loss.to(losses[0].device) for loss in losses]).mean()
    if (
        torch.is_grad_enabled()
        and not total.requires_grad
        and any(r.training and r.weight.requires_grad for r in routers)
    ):
        raise RequestError(
            "the latest forward pass recorded no gradients for the routers; with activation checkpointing, "
            "pass use_reentrant=False"
        )
    return total


@torch.no_grad()
def admit_experts(model: nn.Module, share: float = 1.0) -> None:
    """Let in the experts that the last growth added behind a selection bias. The model's function changes.

    Their bias goes `share` of the way from where it keeps them out to the mean of the old experts'. Raise
    `share` from 0 to 1 over the first steps of training.
    """
    if not 0 <= share <= 1:
        raise RequestError(f"share must be between 0 and 1; got {share!r}")
    core, found = core_of(model), False
    for name, mask in new_entries(model).items():
        is_new = mask.all(-1) if mask.ndim == 2 else mask.new_zeros(())
        router = core.get_submodule(name.rpartition(".")[0])
        for key, bias in router.named_buffers() if is_new.any() and not is_new.all() else ():
            if "bias" in key and bias.numel() == len(is_new):
                old = bias.view(-1)[~is_new]
                bias.view(-1)[is_new] = torch.lerp(old.min() - 1, old.mean(), share)
                found = True
    if not found:
        raise RequestError("the model's last growth added no experts behind a selection bias")

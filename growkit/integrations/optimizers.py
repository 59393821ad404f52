"""Optimizers whose state is not simply shaped like their parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from growkit.integrations.libraries import optional


def _is(optimizer: Any, package: str, name: str) -> bool:
    return (package, name) in ((k.__module__.partition(".")[0], k.__name__) for k in type(optimizer).__mro__)


def factored_axes(optimizer: Any, group: dict[str, Any], shape: Sequence[int]) -> dict[str, int] | None:
    """For an Adafactor, the axis that each factor averages over: none if it keeps this shape whole."""
    if _is(optimizer, "timm", "AdafactorBigVision"):
        choose = optional("timm.optim.adafactor_bv")._factored_dims
        axes = choose(shape, True, group["min_dim_size_to_factor"])
        return dict(zip(("exp_avg_sq_c", "exp_avg_sq_r"), axes or (), strict=False))
    if _is(optimizer, "timm", "Adafactor"):
        axes = optimizer._get_options(group, shape, group["min_dim_size_to_factor"])[0]
    elif _is(optimizer, "transformers", "Adafactor") or (
        "relative_step" in group and "min_dim_size_to_factor" not in group
    ):
        axes = (len(shape) - 2, len(shape) - 1) if len(shape) > 1 else None
    else:
        return None
    return dict(zip(("exp_avg_sq_col", "exp_avg_sq_row"), axes or (), strict=False))


def keeps_factored_axis(key: str) -> bool:
    return key in ("exp_avg_sq_c", "exp_avg_sq_r")


def has_preconditioners(optimizer: Any) -> bool:
    """Kron keeps a triangular matrix or a diagonal for each axis, under "Q"."""
    return _is(optimizer, "timm", "Kron")


def preconditioner_ranks(group: dict[str, Any], shape: Sequence[int]) -> list[int]:
    options = (group[key] for key in ("max_size_triangular", "min_ndim_triangular", "memory_save_mode"))
    factors, _ = optional("timm.optim.kron")._init_Q_exprs(torch.empty(shape, device="meta"), 1.0, *options)
    return [factor.ndim for factor in factors]


def accepts(optimizer: Any, parameter: nn.Parameter, layer: nn.Module | None) -> bool:
    if _is(optimizer, "torch", "Muon"):
        return parameter.ndim == 2
    return not isinstance(optimizer, torch.optim.SparseAdam) or getattr(layer, "sparse", False)


def first_state(optimizer: Any, group: dict[str, Any], parameter: nn.Parameter) -> dict[str, Any]:
    """Most optimizers make the state of a parameter when they first meet it. These don't."""
    known: dict[str, Any] = next((optimizer.state[p] for p in group["params"] if optimizer.state.get(p)), {})
    if "initial_accumulator_value" in group and known.keys() == {"step", "sum"}:
        total = torch.full_like(parameter, group["initial_accumulator_value"])
        return {"step": torch.zeros_like(known["step"]), "sum": total}
    if group.get("fused") and known.get("momentum_buffer") is not None:
        return {"momentum_buffer": torch.zeros_like(parameter)}
    return {}


def refresh(optimizer: Any) -> None:
    """Drop what the optimizer has derived from the old parameters, and makes again by itself."""
    if has_preconditioners(optimizer):
        optimizer._param_exprs.clear()
    if _is(optimizer, "timm", "Adahessian"):
        for parameter in optimizer.get_params():
            if getattr(vars(parameter).get("hess"), "shape", None) != parameter.shape:
                parameter.hess, optimizer.state[parameter]["hessian step"] = 0.0, 0

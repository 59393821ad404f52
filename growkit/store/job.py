"""Grow a checkpoint from file to file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from growkit.analysis import core_of, has_config
from growkit.errors import CheckpointError
from growkit.expansion import commit
from growkit.growth import prepare
from growkit.plan.request import Request
from growkit.store import saving, streaming
from growkit.store.naming import is_factory
from growkit.store.sources import locate, open_source
from growkit.summary import Report
from growkit.trace.borrow import named_tensors


class Result(NamedTuple):
    report: Report
    path: Path
    # The Python call that loads it.
    loader: str


def expand_source(
    name: str,
    request: Request,
    output: Path | None,
    *,
    model: str | None = None,
    shapes: Sequence[Sequence[int]] = (),
    dtype: str | None = None,
    strict: bool = False,
    force: bool = False,
    dry_run: bool = False,
) -> Result:
    if output is not None and not dry_run:
        _check_output(output, Path(name), force)
    path = locate(name)
    if model is None and (sharded := streaming.open_sharded(path, getattr(torch, dtype) if dtype else None)):
        target = output or _beside(name, is_folder=True)
        if not dry_run:
            _check_output(target, path, force)
        if target.suffix != ".safetensors" and (
            report := streaming.widen(sharded, request, shapes, None if dry_run else target)
        ):
            return Result(report, target, f"{type(sharded.model).__name__}.from_pretrained({str(target)!r})")
    source = open_source(path, model, shapes)
    if "routed" in source.stored_notes:
        raise CheckpointError(
            f"{name} is a routed model, whose routes would be lost; grow it while it trains"
        )
    if source.extras:
        source.notes.append("the masks and training state beside the model are not carried over")
    output = output or _beside(name, is_folder=has_config(source.model))
    if not dry_run:
        _check_output(output, source.path, force)
    core = core_of(source.model)
    if dtype:
        source.notes += _convert(core, getattr(torch, dtype))
    growth = prepare(core, source.example, request, strict=strict)
    growth.report.notes[:0] = source.notes
    is_native = False
    if not dry_run:
        commit(core, source.example, growth, inplace=True)
        is_native = saving.write(core, output, companions=source.path.parent)
        if has_config(core) and not is_native and output.is_dir():
            growth.report.notes.append(
                "the config can't state this model, so the folder is in growkit's format"
            )
    loader = f"{type(core).__name__}.from_pretrained" if is_native else "growkit.load"
    own_class = ", model=<your model at its original size>" if model and is_factory(model) else ""
    return Result(growth.report, output, f"{loader}({str(output)!r}{own_class})")


def _beside(name: str, is_folder: bool) -> Path:
    """Next to the file or folder that the user named; for a hub id, in the working folder."""
    given = Path(name)
    if given.is_dir():
        base = given.absolute() if given.name else given.resolve()
        base = base.resolve() if base.name == ".." else base
    else:
        base = (
            given.with_name(given.name.partition(".safetensors")[0]) if given.exists() else Path(given.name)
        )
        base = base.with_suffix("") if given.exists() and base == given else base
    return base.with_name(f"{base.name}-grown{'' if is_folder else '.safetensors'}")


def _check_output(output: Path, source: Path, force: bool) -> None:
    try:
        exists = output.exists()
    except OSError as error:
        raise CheckpointError(f"can't write {output}: {error.strerror}") from error
    if exists and source.exists() and output.samefile(source):
        raise CheckpointError(f"{output} is the input, which growkit never writes over")
    saving.check_target(output)
    if output.is_file() and not force:
        raise CheckpointError(f"{output} exists; pass --force to replace it, or choose another name with -o")


def _convert(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """Like `model.to`, except that tables which a model keeps in float32 on purpose are not rounded."""
    stored, narrowed = model.state_dict().keys(), False
    own = next(model.parameters()).dtype
    is_pretrained = has_config(model)
    for name, tensor in named_tensors(model).items():
        if tensor.is_floating_point() and (name in stored or (tensor.dtype == own and not is_pretrained)):
            narrowed |= torch.promote_types(tensor.dtype, dtype) != dtype
            tensor.data = tensor.data.to(dtype)
    return [f"the weights were first rounded to {dtype}, and the differences are from there"] * narrowed

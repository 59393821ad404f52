"""Grow a checkpoint from file to file."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from growkit.api.training_state import TrainingState
from growkit.errors import CheckpointError, RequestError, some
from growkit.integrations import diffusers, hub, sentence_transformers
from growkit.integrations.labels import class_count, class_names
from growkit.integrations.training_checkpoints import trainer_optimizer
from growkit.integrations.transformers import (
    StockLoaderWarning,
    fits_config,
    has_config,
    output_width,
)
from growkit.integrations.transformers_folders import keep_stated_dtype, runs_own_code
from growkit.limits import check_memory, refusing_if_out_of_memory
from growkit.pipeline.analysis import core_of
from growkit.pipeline.commit import commit
from growkit.pipeline.growth import Growth, RoundingError, prepare
from growkit.progress import announce
from growkit.reporting.report import Report
from growkit.sources import distributed, naming, saving, sharded
from growkit.sources.companions import copy_companions
from growkit.sources.devices import device_named, move_to
from growkit.sources.differences import are_built_alike
from growkit.sources.examples import example_for
from growkit.sources.locating import files_of, settings_beside
from growkit.sources.opening import Source, open_source
from growkit.sources.outputs import check_output, default_output
from growkit.sources.shapes import refuse_early, stand_in_for_dry_run
from growkit.sources.stock import has_stock_folder, stock_loader
from growkit.sources.unused import after_growth
from growkit.steps import Step
from growkit.store.files import as_private_as, atomic, claimed, is_pickle, is_safetensors
from growkit.trace.example import Examples
from growkit.trace.lazy import shapes_only
from growkit.trace.tensors import is_lazy, load_lazy, named_tensors, swap_tensors


class Result(NamedTuple):
    report: Report
    path: Path
    # The Python call that loads it.
    loader: str
    # The bytes of the grown weights.
    size: int


@refusing_if_out_of_memory()
def expand_source(name: str, steps: Sequence[Step], output: Path | None, **options: Any) -> Result:
    """Open the model that `name` stands for, grow it, and write it to `output` or beside the source."""
    try:
        return _expand(name, steps, output, **options)
    except RoundingError:
        # Weights that stay on disk show their rounding only once they are written. That seldom fails.
        return _expand(name, steps, output, checks_rounding=True, **options)


def _expand(
    name: str,
    steps: Sequence[Step],
    output: Path | None,
    *,
    model: str | None = None,
    shapes: Sequence[Sequence[int]] = (),
    dtype: str | None = None,
    device: str = "cpu",
    force: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool | None = None,
    drop_unused: bool = False,
    checks_rounding: bool = False,
) -> Result:
    place = device_named(device, RequestError)
    if output is not None and not dry_run:
        check_output(output, Path(name), force)
    if dry_run and model is None and (stand_in := stand_in_for_dry_run(name)):
        return _plan_only(stand_in, name, steps, output, shapes, dtype)
    if model is None:
        refuse_early(name, steps)
    # A Trainer's state is as large as the model, and has to be in memory.
    trainer_file = None if output and is_safetensors(output) else trainer_optimizer(Path(name))
    source = open_source(
        name, model, shapes, lazy=trainer_file is None, may_guess=True, trust_remote_code=trust_remote_code
    )
    if source.kind:
        raise CheckpointError(
            f"{name} is a {source.kind} model, and would lose that; grow it while it trains"
        )
    if source.extras:
        source.notes.append("the masks and training state beside the model are not carried over")
    if drop_unused and source.unused:
        source.notes.append(f"left out, as asked: {some(list(source.unused))}")
        source.unused = {}
    core = core_of(source.model)
    steps = [step.for_source(source.folder) for step in steps]
    is_distributed = distributed.is_index(source.path)
    output = output or default_output(
        name, is_folder=is_distributed or has_config(core) or diffusers.is_model(core)
    )
    training = _training_state(source, output, trainer_file)
    with nullcontext() if dry_run else claimed(output):
        if not dry_run:
            check_output(output, source.path, force)
        if dtype:
            source.notes += _convert(core, getattr(torch, dtype))
        if training and place.type != "cpu":
            source.notes.append("grown on the CPU, where its optimizer's state is")
        elif place.type != "cpu":
            source.example = source.example.map(lambda tensor: tensor.to(place))
            move_to(core, place)
        width, count = output_width(core), class_count(core)
        if (parts := _folder_parts(source)) and is_safetensors(output):
            raise CheckpointError(f"one file has no room for {parts}; name a folder with -o")
        growth = _grow(source, steps, training, checks_rounding or not is_lazy(core))
        is_free = not any(getattr(step, "native", False) for step in steps)
        if parts and (runs_own_code(core) or not is_free) and not fits_config(core):
            raise CheckpointError(
                f"the config can't state this growth, so the model would not open with {parts}"
            )
        growth.report.notes[:0] = source.notes
        if dry_run and is_lazy(core):
            growth.confirm(core)

        def complete(folder: Path) -> None:
            if training:
                training.write_for_trainer(folder)
            if source.folder:
                used = [source.path, *files_of(source.path), *source.folder.glob("adapter_*")]
                growth.report.notes += copy_companions(
                    source.folder, folder, used, count, class_names(core)[count:] if count else []
                )
                sentence_transformers.widen_layers(folder, width, output_width(core))
                if not dtype:
                    keep_stated_dtype(settings_beside(source.path), folder)
            growth.report.notes += [note for step in growth.steps for note in step.write_files(folder)]

        is_native = False
        with (
            nullcontext()
            if dry_run
            else as_private_as(*files_of(source.path), *filter(None, [source.folder]))
        ):
            if training and training.file == source.path and not dry_run:
                with _files_beside(output, growth):
                    training.write(output, force)
            elif not dry_run:
                with _files_beside(output, growth) if is_safetensors(output) else nullcontext():
                    is_native = _write(source, growth, output, complete, force)
    if source.folder and is_safetensors(output) and has_config(core):
        growth.report.notes.append("one file has no room for a tokenizer or the folder's other files")
    stored = {
        id(tensor): tensor for tensor in core.state_dict(keep_vars=True).values() if torch.is_tensor(tensor)
    }
    size = sum(tensor.numel() * tensor.itemsize for tensor in (*stored.values(), *source.unused.values()))
    return Result(
        growth.report,
        output,
        stock_loader(core, output) if is_native else _loader(source, output, model),
        size,
    )


def _plan_only(
    model: nn.Module,
    name: str,
    steps: Sequence[Step],
    output: Path | None,
    shapes: Sequence[Sequence[int]],
    dtype: str | None,
) -> Result:
    """Do a dry run on a model without weights."""
    folder = Path(name).parent if Path(name).is_file() else Path(name)
    folder = folder if folder.is_dir() else hub.download(name, weights=False)
    steps = [step.for_source(folder) for step in steps]
    with shapes_only():
        examples = Examples.of(example_for(model, shapes))
        report = prepare(model, steps, examples, inplace=True, checks_rounding=False).report
    report.difference, report.new_token_probability, report.expert_shares = math.nan, None, {}
    itemsize = getattr(torch, dtype).itemsize if dtype else next(model.parameters()).itemsize
    return Result(
        report, output or default_output(name, is_folder=True), "", report.parameters_after * itemsize
    )


def _loader(source: Source, output: Path, model: str | None) -> str:
    argument = ", model=<your model at its original size>" if model and naming.is_factory(model) else ""
    if (architecture := source.architecture) and naming.doubt_about(architecture):
        argument = f", {naming.model_argument(architecture)}"
    return f"growkit.load({str(output)!r}{argument})"


def _folder_parts(source: Source) -> str:
    """Name what is part of the model's function and only an ordinary folder can hold. Empty if nothing is."""
    if runs_own_code(source.model):
        return "its own code"
    has_layers = source.folder and sentence_transformers.layer_names(source.folder)
    return "its layers of sentence-transformers" if has_layers else ""


def _training_state(source: Source, output: Path, trainer_file: Path | None) -> TrainingState | None:
    """It is carried if the output has room for it."""
    if is_pickle(output) or (distributed.is_index(source.path) and not is_safetensors(output)):
        training = TrainingState(source.path, core_of(source.model))
        training.check_writable(output)
    elif trainer_file and not is_safetensors(output):
        training = TrainingState(trainer_file, core_of(source.model))
    else:
        if source.left_out:
            kind = f"ends in {source.path.suffix}" if source.path.suffix else "is a folder"
            source.notes.append(f"{source.left_out}; an output that {kind} keeps them")
        return None
    return training


@contextmanager
def _files_beside(output: Path, growth: Growth) -> Iterator[None]:
    """Write the steps' own files beside an output that has no room for them, if that gets written too."""
    with ExitStack() as stack:
        for step in (step for step in growth.steps if step.files):
            saving.check_target(folder := output.with_name(f"{output.stem}-{step.files}"))
            (staged := stack.enter_context(atomic(folder))).mkdir()
            growth.report.notes += [*step.write_files(staged), f"the {step.files} is in {folder}"]
        yield


def _grow(
    source: Source, steps: Sequence[Step], training: TrainingState | None, checks_rounding: bool
) -> Growth:
    model = core_of(source.model)
    growth = prepare(model, steps, Examples.of(source.example), inplace=True, checks_rounding=checks_rounding)
    if training:
        training.prepare(growth.changes)
    if source.unused:
        source.unused = after_growth(source.unused, model, growth.changes)
        source.notes.append(
            f"carried along, though {type(model).__name__} does not use them: {some(list(source.unused))}"
        )
    with warnings.catch_warnings(action="ignore", category=StockLoaderWarning):
        commit(model, growth, (training and training.optimizers) or None)
    if training:
        source.notes += training.follow(growth)
    return growth


def _write(
    source: Source, growth: Growth, output: Path, complete: Callable[[Path], None], force: bool
) -> bool:
    """Write the grown model, and say if its library loads the result."""
    model = core_of(source.model)

    def confirm(rebuilt: nn.Module) -> None:
        move_to(rebuilt, next(model.parameters()).device)
        # Copies and constants are proved by their checksums. Computed values are made anew, and are run.
        if any(c.tensors or c.derived for c in growth.changes) or not are_built_alike(model, rebuilt):
            growth.confirm(rebuilt)

    if is_lazy(model):
        try:
            sharded.write_lazily(model, source.unused, source.path, output, confirm, complete)
            return True
        except sharded.NeedsMemory as reason:
            growth.report.notes.append(f"the weights were read into memory, since {reason}")
        check_memory(sum(parameter.numel() * parameter.itemsize for parameter in model.parameters()))
        load_lazy(model, named_tensors(model))
        growth.confirm(model)
    announce("Writing")
    is_native = saving.write(
        model, output, complete, unused=source.unused, labels=source.labels, overwrite=force
    )
    if (has_config(model) or has_stock_folder(model)) and not is_native and output.is_dir():
        growth.report.notes.append("the config can't state this model, so the folder is in growkit's format")
    return is_native


def _convert(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """Like `model.to`, except that tables which a model keeps in float32 on purpose are not rounded."""
    stored, narrowed = model.state_dict().keys(), False
    own = next(model.parameters()).dtype
    is_pretrained, converted = has_config(model), {}
    for name, tensor in named_tensors(model).items():
        if tensor.is_floating_point() and (name in stored or (tensor.dtype == own and not is_pretrained)):
            narrowed |= torch.promote_types(tensor.dtype, dtype) != dtype
            converted[name] = tensor.detach().to(dtype)
    swap_tensors(model, converted)
    return [f"the weights were first rounded to {dtype}, and the differences are from there"] * narrowed

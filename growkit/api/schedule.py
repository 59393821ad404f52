"""`GrowthSchedule`: train some of a model's blocks, and let the others join as copies of them."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import nn

from growkit.apply.optimizer import admit, groups_of
from growkit.apply.skipping import skip as skip_part
from growkit.apply.skipping import stop_skipping
from growkit.couple.coupler import whole_module_types
from growkit.errors import NothingToGrowError, RequestError, some
from growkit.integrations import fsdp, trainers
from growkit.integrations.wrappers import copy_in, reduce_all_but, unwrap
from growkit.options import whole
from growkit.pipeline.sharded import as_plain
from growkit.plan.identity import Constants
from growkit.plan.stages import DEEP, DEEP_STAGES, STAGES, Entry, check_stages, entries_for, silences_of
from growkit.steps.deepen import Deepen
from growkit.trace.example import Examples
from growkit.trace.explore import trace_model
from growkit.trace.restore import restoring
from growkit.trace.tensors import first_names, named_tensors
from growkit.verify.freshness import looks_trained
from growkit.verify.precision import promote
from growkit.verify.skipping import count_flops, prove_skipping, skippable

# A copy's branches open over this many steps, or a tenth of a shorter run.
_OPENING_STEPS = 30
# The key that marks the optimizer's groups in a run on the stages for deep models.
_MARK = "growkit_deep_stages"


class GrowthSchedule:
    """Train a new model for less: most of its blocks start as the identity, are skipped, and join in stages.

    The blocks are those that `Deepen` would repeat. The model keeps all its parameters throughout, so any
    checkpoint of it is one of the final architecture.

    Args:
        model: The final model, or the DistributedDataParallel around it. It may be under `fully_shard`.
        example_inputs: As for `grow`.
        steps: The optimizer steps of the whole run. With `attach`, the trainer's by default.
        budget: In place of `steps`: spend the FLOPs of this many steps of the whole model.
        stages: From each share of the steps on, the share of the blocks that trains. By default a model
            with 12 blocks in a list, or more, starts with fewer and grows later.
        averages: Averaged copies of the model, which get the same new blocks.
        only: Glob patterns of the blocks or block lists that may join late.
        skip: Glob patterns of those that train from the start.
        overwrite: Start even if the blocks that are to wait have trained weights, which are then lost.

    Attributes:
        steps: The steps of the run, also where they follow from `budget`.
        cost: The FLOPs of an average step, as a share of the whole model's.

    Raises:
        GrowkitError: No block can join late, and nothing has changed.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
        steps: int | None = None,
        *,
        budget: int | None = None,
        stages: Mapping[float, float] | None = None,
        averages: Sequence[Any] = (),
        only: str | Sequence[str] = (),
        skip: str | Sequence[str] = (),
        overwrite: bool = False,
    ) -> None:
        if stages is not None:
            check_stages(stages)
        if steps is not None and budget is not None:
            raise RequestError("give steps or budget, not both")
        self.steps = None if steps is None else whole("steps", steps, 1)
        step = Deepen(blocks=1, only=only, skip=skip)  # type: ignore[arg-type]
        with as_plain(model, Examples.of(example_inputs)) as (core, examples), restoring(core):
            self._plan(core, promote(core, examples), step, stages)
        if budget is not None:
            self.steps = int(whole("budget", budget, 1) / self.cost)
        self._model, self._core, self._overwrite = model, core, overwrite
        self._averages = [copy_in(average, core) for average in averages]
        self._done = -1
        # The last norms that wait for the post-norm block after them.
        self._held: set[str] = set()

    def _plan(
        self, model: nn.Module, examples: Examples, step: Deepen, stages: Mapping[float, float] | None
    ) -> None:
        trace = trace_model(model, examples, whole_module_types())
        chosen, blocks = step.repeatable(trace), Deepen(blocks=1).repeatable(trace)
        paths = {block.path for block in chosen}
        silences = {block: s for block, s in silences_of(model, blocks).items() if block.path in paths}
        self._forms = skippable(model, examples, trace, silences)
        silences = {block: s for block, s in silences.items() if self._forms.keys() >= set(block.parts)}
        is_deep = stages is None and any(len(block.home.names) >= DEEP for block in silences)
        stages = stages or (DEEP_STAGES if is_deep else STAGES)
        self._entries = entries_for(model, blocks, silences, stages)
        # What release 0.2 did with such a model. A run that it began goes on so.
        self._former = entries_for(model, blocks, silences, STAGES) if is_deep else []
        if not self._entries:
            raise NothingToGrowError(
                f"none of {some(sorted(paths), 2)} can join late: that takes a list of two or more blocks "
                "that can return just their input, through weights that they share with no other layer"
            )
        prove_skipping(model, examples, trace, self._entries, self._forms)
        flops = [
            count_flops(
                model, examples[0], (entry for entry in self._entries if entry.time > time), self._forms
            )
            for time in stages
        ]
        lengths = [end - start for start, end in pairwise([*stages, 1])]
        spent = sum(length * count for length, count in zip(lengths, flops, strict=True))
        self.cost = spent / flops[-1] if spent else 1.0

    def __str__(self) -> str:
        lines = [
            f"After {time:.0%} of the steps: {some([entry.path for entry in entries], 8)}"
            for time, entries in groupby(self._entries, lambda entry: entry.time)
        ]
        return "\n".join(
            [*lines, f"This saves {1 - self.cost:.0%} of the FLOPs of as many steps of the whole model"]
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model skips nothing, so the next step has to set that up again."""
        return vars(self) | {"_done": -1}

    def begin_step(self, step: int, optimizer: Any = None) -> None:
        """Call this before each forward pass, with the number of optimizer steps that are done.

        All else follows from that number, so a resumed run needs no state of the schedule's.
        """
        self._advance(whole("step", step, 0), self._model, optimizer, [])

    def attach(self, trainer: Any) -> None:
        """Add the schedule to a transformers or Lightning trainer, as a callback."""
        trainers.add_listener(trainer, self._core, _InTrainer(self))

    def close(self) -> None:
        """Let all blocks run and train, for a run that stops early.

        One that has not joined is still the identity.
        """
        self._skip([], self._model)
        self._done = -1

    def _joins_at(self, entry: Entry) -> int:
        if self.steps is None:
            raise RequestError("give GrowthSchedule the number of steps, or attach it to a trainer")
        return min(round(entry.time * self.steps), self.steps - 1)

    @torch.no_grad()
    def _advance(self, step: int, model: nn.Module, optimizer: Any, averages: list[Any]) -> None:
        if step == self._done:
            return  # Gradients are being accumulated.
        is_start = self._done < 0 or step < self._done
        if is_start and self._former:
            self._choose_stages(step, optimizer)
        due = range(step if is_start else self._done + 1, step + 1)
        waiting = [entry for entry in self._entries if self._joins_at(entry) > step]
        joining = [entry for entry in self._entries if self._joins_at(entry) in due]
        if is_start or joining:
            fsdp.reshard(self._core)
            if step == 0:
                self._check_new()
            elif is_start:
                self._check_resumed(step, waiting + joining)
            for each in (self._core, *self._averages, *averages):
                _fill(each, _constants(self._entries if step == 0 else []))
                _join(each, joining)
            self._admit(optimizer, joining)
            self._skip(waiting, model)
        self._open(due)
        self._done = step

    def _choose_stages(self, step: int, optimizer: Any) -> None:
        """Go on with the former stages if the run began with those. Its weights or its optimizer tell."""
        groups = groups_of(optimizer)
        if step and not any(_MARK in group for group in groups):
            fsdp.reshard(self._core)
            waiting = [entry for entry in self._entries if self._joins_at(entry) >= step]
            if not waiting or not self._are_silent(waiting):
                self._entries, self._former = self._former, []
                return
        for group in groups:
            group[_MARK] = True

    def _are_silent(self, entries: list[Entry]) -> bool:
        constants = _constants(entries).items()
        return all(fsdp.gathered(_tensor(self._core, name)).eq(value).all() for name, value in constants)

    def _check_new(self) -> None:
        entries = [] if self._overwrite else self._entries
        if trained := [
            e.path for e in entries if looks_trained(self._core.get_submodule(e.path), fsdp.gathered)
        ]:
            raise RequestError(
                f"the weights of {some(trained, 3)} look trained, and step 0 would overwrite them. Resume at "
                "the run's own step, keep them with skip=, or use growkit.deepen; to lose them, pass "
                "overwrite=True"
            )

    def _check_resumed(self, step: int, waiting: list[Entry]) -> None:
        if not self._are_silent(waiting):
            raise RequestError(
                f"these are not the weights of step {step} of this schedule: blocks that are yet to join "
                "have trained. Load the run's checkpoint, and give its steps and stages"
            )

    def _admit(self, optimizer: Any, joining: list[Entry]) -> None:
        """Give each parameter that starts to train the optimizer's state of its source."""
        parameters = dict(self._core.named_parameters(remove_duplicate=False))
        for entry in joining:
            sources = dict.fromkeys(entry.silence.earlier_norm) | entry.sources
            admit(
                optimizer,
                {parameters[n]: parameters.get(s or "") for n, s in sources.items() if n in parameters},
            )

    def _skip(self, waiting: list[Entry], model: nn.Module) -> None:
        skipped = {path for entry in waiting for path in entry.parts}
        for path in (path for entry in self._entries for path in entry.parts):
            if path in skipped:
                part = self._core.get_submodule(path)
                skip_part(part, self._forms[path], is_sharded=fsdp.is_unit(part))
            else:
                stop_skipping(self._core.get_submodule(path))
        fsdp.reshard(self._core)
        parameters = dict(self._core.named_parameters())
        for name in self._held:
            parameters[name].requires_grad_()
        self._held = {
            n for entry in waiting for n in entry.silence.earlier_norm if parameters[n].requires_grad
        }
        for name in self._held:
            parameters[name].requires_grad_(False)
        idle = [parameters[name] for entry in waiting for name in entry.sources if name in parameters]
        reduce_all_but(model if unwrap(model) is not model else self._model, idle)

    def _open(self, steps: range) -> None:
        """Each step adds a share of the source's silenced weights, so the copy is whole without a jump."""
        length = max(min(_OPENING_STEPS, (self.steps or 0) // 10), 1)
        counts = [sum(0 < step - self._joins_at(e) <= length for step in steps) for e in self._entries]
        if any(counts):
            fsdp.reshard(self._core)
        for entry, count in zip(self._entries, counts, strict=True):
            for name, value in entry.silence.branches.items() if count else ():
                if source := entry.sources[name]:
                    target = _tensor(self._core, source)
                    _tensor(self._core, name).add_(target - value, alpha=count / length)


class _InTrainer:
    """Follows a trainer's steps."""

    def __init__(self, schedule: GrowthSchedule) -> None:
        self.schedule = schedule

    def before_step(
        self, step: int, steps: float, model: nn.Module, optimizer: Any, averages: list[nn.Module]
    ) -> None:
        if self.schedule.steps is None and steps == math.inf:
            raise RequestError(
                "the trainer has no last step; give it max_steps, or give GrowthSchedule the steps"
            )
        self.schedule.steps = self.schedule.steps or int(steps)
        self.schedule._advance(step, model, optimizer, averages)  # noqa: SLF001

    def after_training(self) -> None:
        self.schedule.close()


def _tensor(model: nn.Module, name: str) -> torch.Tensor:
    """A parameter, or a buffer such as the scale of a block's result."""
    path, _, own = name.rpartition(".")
    return getattr(model.get_submodule(path), own)


def _constants(entries: Sequence[Entry]) -> Constants:
    return {name: value for entry in entries for name, value in entry.silence.constants.items()}


def _fill(model: nn.Module, constants: Constants) -> None:
    for name, value in constants.items():
        _tensor(model, name).fill_(value)


def _join(model: nn.Module, entries: Sequence[Entry]) -> None:
    """Make each block a copy of its source that still returns its input."""
    first, tensors = first_names(model), named_tensors(model)
    for entry in entries:
        stored = {f"{entry.path}.{key}" for key in model.get_submodule(entry.path).state_dict()}
        for name, source in entry.sources.items():
            if source and name in stored:
                tensors[name].copy_(tensors[first[source]])
        _fill(model, entry.silence.branches | entry.silence.own_norm)

"""`GrowthSchedule`: train some of a model's blocks, and let the others join as copies of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from growkit.apply.optimizer import admit
from growkit.apply.skipping import skip as skip_part
from growkit.apply.skipping import stop_skipping
from growkit.couple.coupler import whole_module_types
from growkit.errors import NothingToGrowError, RequestError, some
from growkit.integrations import trainers
from growkit.integrations.wrappers import copy_in, reduce_all_but, unwrap
from growkit.options import whole
from growkit.pipeline.analysis import core_of
from growkit.plan.blocks import find_blocks
from growkit.plan.stages import STAGES, Entry, check_stages, entries_for
from growkit.steps.deepen import Deepen
from growkit.torch_private import children_of
from growkit.trace.example import Examples
from growkit.trace.explore import trace_model
from growkit.trace.restore import restoring
from growkit.verify.precision import promote
from growkit.verify.skipping import prove_skipping, skippable

# A copy's branches open over this many steps, or a tenth of a shorter run.
_OPENING_STEPS = 30


class GrowthSchedule:
    """Train a new model for less: most of its blocks start as the identity, are skipped, and join in stages.

    The model keeps all its parameters throughout, so any checkpoint of it is one of the final architecture.
    Step 0 overwrites weights of those blocks: this is for training from scratch.

    Args:
        model: The final model, or the DistributedDataParallel around it.
        example_inputs: As for `expand`.
        steps: The optimizer steps of the whole run. With `attach`, the trainer's by default.
        stages: From each share of the steps on, the share of the blocks that trains.
        averages: Averaged copies of the model, which get the same new blocks.
        only: Glob patterns of the blocks or block lists that may join late.
        skip: Glob patterns of those that train from the start.

    Raises:
        GrowkitError: No block can join late, and nothing has changed.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any,
        steps: int | None = None,
        *,
        stages: Mapping[float, float] | None = None,
        averages: Sequence[Any] = (),
        only: str | Sequence[str] = (),
        skip: str | Sequence[str] = (),
    ) -> None:
        stages = STAGES if stages is None else stages
        check_stages(stages)
        self.steps = None if steps is None else whole("steps", steps, 1)
        self._model, self._core = model, core_of(model)
        self._averages = [copy_in(average, self._core) for average in averages]
        self._done = -1
        with restoring(core := self._core):
            examples = promote(core, Examples.of(example_inputs))
            trace = trace_model(core, examples, whole_module_types())
            step = Deepen.model_validate({"blocks": 1, "only": only, "skip": skip})
            found = find_blocks(trace, step.only, step.skip)
            self._forms = skippable(core, examples, trace, found)
            # A post-norm block stops being the identity once the norm before it has trained.
            plain = [b for b in found if b.identity and not b.identity.last_norm]
            blocks = [b for b in plain if self._forms.keys() >= set(b.parts)]
            lengths = {b.parent: len(children_of(core.get_submodule(b.parent))) for b in blocks}
            self._entries = entries_for(blocks, lengths, stages)
            if not self._entries:
                raise NothingToGrowError(
                    f"none of {some([block.path for block in found], 2)} can join late: that takes a list of "
                    "two or more blocks that can return just their input, as pre-norm and ResNet blocks can"
                )
            prove_skipping(core, examples, [entry.block for entry in self._entries], self._forms)

    def __str__(self) -> str:
        joining: dict[float, list[str]] = {}
        for block, time, _ in sorted(self._entries, key=lambda entry: entry.time):
            joining.setdefault(time, []).append(block.path)
        return "\n".join(
            f"After {time:.0%} of the steps: {some(paths, 8)}" for time, paths in joining.items()
        )

    def begin_step(self, step: int, optimizer: Any = None) -> None:
        """Call this before each forward pass, with the number of optimizer steps that are done.

        All else follows from that number, so a resumed run needs no state of the schedule's.
        """
        self._advance(whole("step", step, 0), self._model, optimizer, [])

    def attach(self, trainer: Any) -> None:
        """Add the schedule to a transformers or Lightning trainer, as a callback."""

        def begin(step: int, steps: int, model: nn.Module, optimizer: Any, averages: list[Any]) -> None:
            self.steps = self.steps or whole("the trainer's number of steps", steps, 1)
            self._advance(step, model, optimizer, averages)

        trainers.call_before_steps(trainer, self._core, begin)

    def _joins_at(self, entry: Entry) -> int:
        if self.steps is None:
            raise RequestError("give GrowthSchedule the number of steps, or attach it to a trainer")
        return min(round(entry.time * self.steps), self.steps - 1)

    @torch.no_grad()
    def _advance(self, step: int, model: nn.Module, optimizer: Any, averages: list[Any]) -> None:
        if step == self._done:
            return  # Gradients are being accumulated.
        is_start = self._done < 0 or step < self._done
        due = range(step if is_start else self._done + 1, step + 1)
        waiting = [entry for entry in self._entries if self._joins_at(entry) > step]
        joining = [entry for entry in self._entries if self._joins_at(entry) in due]
        if is_start or joining:
            core_of(model)
            models = [self._core, *self._averages, *averages]
            if step == 0:
                for each in models:
                    self._silence(each, self._entries)
            elif is_start:
                self._check_resumed(step, waiting + joining)
            for each in models:
                self._join(each, joining)
            for entry in sorted(joining, key=lambda entry: entry.time):
                admit(optimizer, entry.sources())
            self._skip(waiting, model)
        self._open(due)
        self._done = step

    def _constants(self, model: nn.Module, entries: list[Entry]) -> Iterator[tuple[torch.Tensor, float]]:
        for identity in filter(None, (entry.block.identity for entry in entries)):
            yield from ((model.get_parameter(name), value) for name, value in identity.constants.items())

    def _silence(self, model: nn.Module, entries: list[Entry]) -> None:
        for parameter, value in self._constants(model, entries):
            parameter.fill_(value)

    def _check_resumed(self, step: int, waiting: list[Entry]) -> None:
        if not all(parameter.eq(value).all() for parameter, value in self._constants(self._core, waiting)):
            raise RequestError(
                f"these are not the weights of step {step} of this schedule: blocks that are yet to join "
                "have trained. Start at step 0, or load the run's checkpoint and give its steps and stages"
            )

    def _join(self, model: nn.Module, entries: list[Entry]) -> None:
        for block, _, source in sorted(entries, key=lambda entry: entry.time):
            if source:
                model.get_submodule(block.path).load_state_dict(model.get_submodule(source.path).state_dict())
        self._silence(model, entries)

    def _skip(self, waiting: list[Entry], model: nn.Module) -> None:
        for entry in self._entries:
            for path in entry.block.parts:
                part = self._core.get_submodule(path)
                skip_part(part, self._forms[path]) if entry in waiting else stop_skipping(part)
        idle = {parameter for entry in waiting for parameter in entry.block.module.parameters()}
        reduce_all_but(model if unwrap(model) is not model else self._model, idle)

    def _open(self, steps: range) -> None:
        """Each step adds a share of the source's silenced weights, so the copy is whole without a jump."""
        length = max(min(_OPENING_STEPS, (self.steps or 0) // 10), 1)
        for entry in self._entries:
            block, _, source = entry
            count = sum(0 < step - self._joins_at(entry) <= length for step in steps)
            for name, value in block.identity.constants.items() if count and block.identity else ():
                if source:
                    target = source.module.get_parameter(name.removeprefix(f"{block.path}."))
                    self._core.get_parameter(name).add_(target - value, alpha=count / length)

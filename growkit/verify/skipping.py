"""Prove that a model computes the same whether it runs its identity blocks or skips them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from growkit.apply.skipping import UNKNOWN, Form, recording_forms, skip
from growkit.errors import VerificationError, refusing
from growkit.plan.blocks import Block
from growkit.plan.stages import Entry, Silence
from growkit.settings.lists import is_under
from growkit.trace.example import Example, Examples
from growkit.trace.graph import Trace
from growkit.trace.lazy import mapped
from growkit.trace.paths import PathKind
from growkit.trace.restore import restoring
from growkit.trace.tensors import named_tensors, swap_tensors
from growkit.verify.precision import TOLERANCES
from growkit.verify.reference import Reference


def _silence(model: nn.Module, silences: Iterable[Silence]) -> None:
    tensors = named_tensors(model)
    constants = (item for silence in silences for item in silence.constants.items())
    filled = {
        n: mapped(tensors[n], tensors[n].shape, partial(torch.full_like, fill_value=v)) for n, v in constants
    }
    swap_tensors(model, filled)


def _skip(model: nn.Module, entries: Iterable[Entry], forms: Mapping[str, Form]) -> None:
    for path in (path for entry in entries for path in entry.parts):
        skip(model.get_submodule(path), forms[path], in_eval_mode=True)


def _has_further_readers(trace: Trace, path: str) -> bool:
    """Whether anything outside a block reads its later results. Attention weights are mostly dropped."""
    later = (node for call in trace.calls[path] for node in call.outputs[1:])
    return not all(is_under(user.meta.get("module", ""), path) for node in later for user in node.users)


def skippable(
    model: nn.Module, examples: Examples, trace: Trace, silences: Mapping[Block, Silence]
) -> dict[str, Form]:
    """By path, the forms of those parts of the blocks that return their arguments once they are silenced."""
    parts = {model.get_submodule(path): path for block in silences for path in block.parts}
    first_only = {part for part, path in parts.items() if not _has_further_readers(trace, path)}
    with restoring(model), recording_forms(list(parts), first_only) as forms:
        _silence(model, silences.values())
        for example in examples:
            example.run(model)
    return {parts[module]: form for module, form in forms.items() if form != UNKNOWN}


def prove_skipping(
    model: nn.Module, examples: Examples, trace: Trace, entries: Sequence[Entry], forms: Mapping[str, Form]
) -> None:
    """Refuse if skipping the blocks changes an output.

    One may do more than return, such as leave keys for a later one.
    """
    with restoring(model), refusing(VerificationError, "the model does not run without its waiting blocks"):
        _silence(model, (entry.silence for entry in entries))
        reference = Reference(model, examples, trace)
        _skip(model, entries, forms)
        cases = [case for case in reference.cases if case.path.kind in (PathKind.GIVEN, PathKind.TRAINING)]
        found = reference.difference(model, [], cases=cases)
    if not found <= TOLERANCES[torch.float32]:
        raise VerificationError(
            f"skipping the waiting blocks changes the output by {found:.1e} of its scale; keep those that "
            "other code depends on with skip="
        )


def count_flops(
    model: nn.Module, example: Example, waiting: Iterable[Entry], forms: Mapping[str, Form]
) -> int:
    """The FLOPs of a forward pass without the `waiting` blocks, as torch counts them."""
    with restoring(model), FlopCounterMode(display=False) as counter, ExitStack() as undo:
        # torch counts nothing for the fused operation that its encoder layers use in eval mode.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        _skip(model, waiting, forms)
        example.run(model)
    return counter.get_total_flops()

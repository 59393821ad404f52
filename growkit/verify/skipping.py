"""Prove that a model computes the same whether it runs its identity blocks or skips them."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from growkit.apply.skipping import UNKNOWN, Form, recording_forms, skip
from growkit.errors import VerificationError, refusing
from growkit.plan.blocks import Block
from growkit.settings.lists import is_under
from growkit.trace.example import Examples
from growkit.trace.graph import Trace
from growkit.trace.restore import restoring
from growkit.trace.tensors import named_tensors, swap_tensors
from growkit.verify.difference import difference
from growkit.verify.precision import TOLERANCES


def _silence(model: nn.Module, blocks: Sequence[Block]) -> None:
    tensors = named_tensors(model)
    constants = (item for block in blocks if block.identity for item in block.identity.constants.items())
    swap_tensors(model, {name: torch.full_like(tensors[name], value) for name, value in constants})


def _has_further_readers(trace: Trace, path: str) -> bool:
    """Whether anything outside a block reads its later results. Attention weights are mostly dropped."""
    later = (node for call in trace.calls[path] for node in call.outputs[1:])
    return not all(is_under(user.meta.get("module", ""), path) for node in later for user in node.users)


def skippable(model: nn.Module, examples: Examples, trace: Trace, blocks: Sequence[Block]) -> dict[str, Form]:
    """By path, the forms of those parts of the blocks that return their arguments once they are silenced."""
    parts = {model.get_submodule(path): path for block in blocks for path in block.parts}
    first_only = {part for part, path in parts.items() if not _has_further_readers(trace, path)}
    with restoring(model), recording_forms(list(parts), first_only) as forms:
        _silence(model, blocks)
        for example in examples:
            example.run(model)
    return {parts[module]: form for module, form in forms.items() if form != UNKNOWN}


def prove_skipping(
    model: nn.Module, examples: Examples, blocks: Sequence[Block], forms: Mapping[str, Form]
) -> None:
    """A block may do more than return a result, such as leave keys for a later one."""
    with restoring(model), refusing(VerificationError, "the model does not run without its waiting blocks"):
        _silence(model, blocks)
        expected = [example.run(model) for example in examples]
        for path in (path for block in blocks for path in block.parts):
            skip(part := model.get_submodule(path), forms[path])
            part.training = True
        found = max(map(difference, expected, (example.run(model) for example in examples)))
    if not found <= TOLERANCES[torch.float32]:
        raise VerificationError(
            f"skipping the waiting blocks changes the output by {found:.1e} of its scale; keep those that "
            "other code depends on with skip="
        )

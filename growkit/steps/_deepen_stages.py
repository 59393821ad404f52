"""Deepen all stages of a diffusers U-Net at once, which is the only way that its config can state."""

from dataclasses import replace

from torch import nn

from growkit.errors import Attempt
from growkit.integrations import diffusers_stages as stages
from growkit.limits import check_memory
from growkit.plan.change import Change
from growkit.steps._deepen_plan import DeepenPlan, Insertion
from growkit.steps._deepen_search import judge
from growkit.steps._trial import Proof, Trial
from growkit.torch_private import children_of
from growkit.trace.lazy import values_of
from growkit.trace.variations import resized


class StagesPlan(DeepenPlan):
    """New ResNet blocks take other numbers of channels than their sources, so the config builds them."""

    kind = "stages"

    def make_blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        made, empty = super().make_blocks(model), stages.empty_model(model)
        return {
            path: _filled_from(empty.get_submodule(path), block) if stages.is_resnet(path) else block
            for path, block in made.items()
        }

    def record(self) -> Change:
        change = super().record()
        return replace(
            change, added={p: None if stages.is_resnet(p) else old for p, old in change.added.items()}
        )


def _filled_from(block: nn.Module, source: nn.Module) -> nn.Module:
    """Give an empty block the weights of `source`, cut or repeated to its own shapes."""
    known, like, values = dict(source.named_parameters()), next(source.parameters()), {}
    for name, empty in block.named_parameters():
        if (value := stages.shortcut(name, empty.shape)) is None:
            value = values_of(known[name])
            for axis, size in enumerate(empty.shape):
                value = resized(value, {value.shape[axis]: size}, [axis])
        values[name] = value.to(like.device, like.dtype)
    block.load_state_dict(values, assign=True)
    return block.train(source.training)


def prove_stages(trial: Trial, count: int) -> Proof | None:
    """Prove `count` more blocks in each stage. None if the model has no such stages, or the plan fails."""
    insertions, constants, size = [], dict[str, float](), 0
    for path, last in stages.stage_lists(trial.model):
        members = children_of(trial.model.get_submodule(path))
        order = (*range(last + 1), *[last] * count, *range(last + 1, len(members)))
        insertions.append(insertion := Insertion(path=path, names=tuple(members), order=order))
        source = members[str(last)]
        for new in (new for new, _, is_new in insertion.paths() if is_new and source is not None):
            constants |= {f"{new}.{name}": 0.0 for name in stages.silencing(source)}
            size += sum(p.numel() * p.itemsize for p in source.parameters() if not p.is_cuda)
    if not insertions:
        return None
    check_memory(size)
    old, new = stages.deeper_setting(trial.model, count)
    plan = StagesPlan(
        insertions=tuple(insertions), constants=constants, attributes={stages.SETTING: (old, new)}
    )
    with Attempt("deepening every stage") as attempt:
        verdict = judge(trial, plan)
    if failure := attempt.error or verdict.failure:
        trial.notes.append(f"layers_per_block stays, since with {new} {failure}")
        return None
    trial.notes.append(f"every stage gets the new blocks: layers_per_block goes from {old} to {new}")
    return trial.proof(plan, {}, verdict.difference)

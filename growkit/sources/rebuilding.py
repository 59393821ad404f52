"""Build a model again from what is stored of it, and check that it is the same."""

from torch import nn

from growkit.errors import VerificationError, some
from growkit.pipeline.history import History
from growkit.sources import differences, layers
from growkit.sources.architectures import build
from growkit.sources.edits import Edits, apply_early, apply_late
from growkit.sources.loading import restore
from growkit.sources.replay import replay
from growkit.store.metadata import Record, Tensors
from growkit.torch_private import children_of
from growkit.trace.attributes import walk


def edits_of(model: nn.Module, history: History, state: Tensors) -> Edits:
    """What the architecture and the steps don't say of the model. Raises if that is more than edits can."""
    assert history.architecture is not None
    rebuilt, size = build(history.architecture, blank=True), sum(t.numel() for t in state.values())
    changes = [plan.change for plan in history.plans]
    edits = Edits(outdated=differences.edits_to_grown_parts(model, changes).outdated)
    hooked = [path for change in changes for path in change.hooked]
    for path, layer in differences.other_layers(model, rebuilt):
        if layer is not None and any(f"{inner}.".startswith(f"{path}.") for inner in hooked):
            edits.layers[path] = layers.describe(layer)
    apply_early(rebuilt, edits, size)
    edits.outdated += replay(rebuilt, history.plans, size, edits, is_tolerant=True)
    for path, layer in differences.other_layers(model, rebuilt):
        edits.layers[path] = None if layer is None else layers.describe(layer)
        if layer is not None and edits.layers[path] is None:
            raise VerificationError(f"{path} is a {type(layer).__name__}, which a file can't name")
    apply_late(rebuilt, edits, state, size)
    edits.reparametrised = differences.other_reparametrisations(model, rebuilt)
    apply_late(rebuilt, Edits(reparametrised=edits.reparametrised), state, size)
    edits.tensors = differences.other_tensors(model, rebuilt)
    edits.settings = differences.other_settings(model, rebuilt)
    return edits


def check(model: nn.Module, record: Record[History], tensors: Tensors, is_known: bool) -> None:
    """Load the file's contents as `load` would. `is_known`: the model was built by the same name."""
    architecture = record.history.architecture
    assert architecture is not None
    rebuilt = build(architecture, tensors, blank=True)
    restore(rebuilt, record, tensors, architecture)
    if left := [*dict(differences.other_layers(model, rebuilt)), *differences.other_settings(model, rebuilt)]:
        raise VerificationError(f"the rebuilt model differs in {some(left)}")
    if _order(model) != _order(rebuilt):
        raise VerificationError("the rebuilt model runs its layers in another order")
    doubts = list(differences.doubts(model, rebuilt))
    if doubts and not differences.computes_the_same(
        model, rebuilt, if_unknown=is_known and not differences.has_code(model, doubts)
    ):
        raise VerificationError(f"the rebuilt model computes something else; it differs in {some(doubts)}")


def _order(model: nn.Module) -> list[tuple[str, ...]]:
    return sorted(
        (path, *children_of(m)) for path, m in walk(model) if isinstance(m, nn.Sequential | nn.ModuleList)
    )

"""Tensors outside the blocks that have a slice for each, such as Gemma 4's embeddings for each layer."""

from torch import nn

from growkit.errors import Attempt
from growkit.settings.rebuild import Rebuild, configs_in, rebuild
from growkit.steps._deepen_plan import DeepenPlan, Table
from growkit.steps._trial import Trial
from growkit.trace import attributes
from growkit.trace.sizes import plain
from growkit.trace.tensors import named_tensors


def with_tables(trial: Trial, plan: DeepenPlan) -> DeepenPlan | None:
    """Extend the plan by the tensors that its configs would build larger. None if there are none."""
    with trial.installed(plan, {}) as grown, Attempt("building the deeper model from its config"):
        for config in configs_in(attributes.walk(grown)):
            if tables := _tables(grown, built := rebuild(grown, config), plan):
                owners, numbers = {name.rpartition(".")[0] for name in tables}, attributes.numbers(grown)
                sizes = {
                    path: (numbers[path], plain(size))
                    for path, size in built.numbers.items()
                    if path.rpartition(".")[0] in owners and numbers.get(path, size) != size
                }
                return plan.replaced(tables=tables, attributes=plan.attributes | sizes)
    return None


def _tables(grown: nn.Module, built: Rebuild, plan: DeepenPlan) -> dict[str, Table]:
    """Find the axes that the rebuilt model has longer in the same ratio as a list."""
    found, inside = {}, tuple(f"{each.path}." for each in plan.insertions)
    for name, tensor in named_tensors(grown).items():
        for axis, (old, new) in enumerate(zip(tensor.shape, built.shapes.get(name, ()), strict=False)):
            for number, each in enumerate(plan.insertions):
                width, rest = divmod(old, len(each.names))
                if width and not rest and new == width * len(each.order) and not name.startswith(inside):
                    found[name] = Table(number, axis, width)
    return found

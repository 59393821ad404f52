"""Find the mixtures of experts that a model has already: growkit's, a library's or the user's own."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field
from torch import fx, nn

from growkit.mixture.layers import ExpertLinear
from growkit.plan.feed_forward import Size
from growkit.trace.attributes import join
from growkit.trace.graph import Trace
from growkit.trace.sizes import Attribute, origin_of, plain
from growkit.trace.tensors import named_tensors

_CHOOSING = ("topk", "argmax", "max")
_COUNT = re.compile(r"(?!.*(shared|per_|top|active|zero|dim|size|width)).*expert.*")
_TOP_K = re.compile(r"(?!.*group)(.*top_?k|.*per_tok(en)?|(.*_)?k|.*active.*)")


class Mixture(BaseModel, frozen=True):
    # The module in whose call the experts are chosen.
    path: str
    count: Size
    top_k: Size
    # The shapes of the tensors that have an entry for each expert. They include those named below.
    tensors: dict[str, tuple[Annotated[int, Field(ge=0)], ...]]
    router: str
    # What is added to the scores for choosing experts, and not for weighting them.
    selection_bias: str | None = None
    # The router first chooses among this many runs of experts.
    groups: Size = 1
    # The list of experts, if each is a module. Otherwise they are stacked in `tensors`.
    modules: str | None = None
    # The weight of the experts' last layer: in `tensors`, or within each of the `modules`.
    output: str
    output_shape: tuple[Size, ...]

    @property
    def expert_paths(self) -> list[str]:
        """The tensors or modules of which a token uses only its experts' share."""
        home = self.router.rpartition(".")[0] + "."
        is_stack = [n for n, shape in self.tensors.items() if len(shape) > 2 or not n.startswith(home)]
        return [self.modules] if self.modules else is_stack

    @classmethod
    def of_layers(cls, model: nn.Module, paths: Sequence[str]) -> Self:
        """Describe the mixture that these layers of growkit's make."""
        router: Any = model.get_submodule(f"{paths[0]}.router")
        tensors = {
            join(path, name): tuple(tensor.shape)
            for path in paths
            for name, tensor in model.get_submodule(path).named_parameters()
        }
        return cls(
            path=f"{paths[0]}.router",
            count=len(router.weight),
            top_k=router.top_k,
            tensors=tensors,
            router=f"{paths[0]}.router.weight",
            output=f"{paths[-1]}.weight",
            output_shape=tensors[f"{paths[-1]}.weight"],
        )


def find_mixtures(trace: Trace) -> list[Mixture]:
    model, found, layers = trace.modules[0][1], {}, list[str]()
    for node in trace.graph.nodes:
        if node.target is ExpertLinear:
            layers.append(node.meta["module"])
            if model.get_submodule(layers[-1]).is_last:
                found[layers[0]], layers = Mixture.of_layers(model, layers), []
        elif node.meta.get("operation") in _CHOOSING and (mixture := _chosen_by(node, trace)):
            # A router with groups chooses several times, and the last choice is that of the experts.
            found[mixture.path] = mixture
    return list(found.values())


def _top_k(node: fx.Node) -> Any:
    return 1 if node.meta["operation"] != "topk" else node.args[1] if len(node.args) > 1 else node.kwargs["k"]


def _state(node: Any) -> str | None:
    """The parameter or buffer that a node is, or is a cast or a view of."""
    while isinstance(node, fx.Node) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    is_state = isinstance(node, fx.Node) and node.op == "get_attr" and "unknown" not in node.meta
    return str(node.target) if is_state else None


def _scoring(choice: fx.Node) -> tuple[list[str], list[fx.Node]]:
    """The weights of the layers whose outputs are chosen from, and the operations after those."""
    weights, waiting, between = list[str](), choice.all_input_nodes[:1], list[fx.Node]()
    while waiting and len(between) < 100:
        if (node := waiting.pop(0)).meta.get("operation") in ("linear", "matmul", "mm"):
            weights += filter(None, map(_state, node.args[1:2]))
        elif node not in between:
            between.append(node)
            waiting += node.all_input_nodes
    return weights, between


def _chosen_by(choice: fx.Node, trace: Trace) -> Mixture | None:
    """The mixture whose experts this operation chooses, if it does."""
    model, (weights, between) = trace.modules[0][1], _scoring(choice)
    count = (choice.all_input_nodes[0].meta.get("shape") or (0,))[-1]
    if not weights or count < 2 or trace.state_nodes[weights[0]].meta["shape"][0] != count:
        return None
    router, path = weights[0], weights[0]
    for _ in range(3):
        home, path = path, path.rpartition(".")[0]
        owner = model.get_submodule(path)
        shapes = {join(path, name): tuple(t.shape) for name, t in named_tensors(owner).items()}
        stacks = {
            n.rpartition(".")[0] for n, shape in shapes.items() if len(shape) == 3 and shape[0] == count
        }
        lists = [join(path, name) for name, child in owner.named_children() if _is_list_of(child, count)]
        lists = [name for name in lists if not router.startswith(f"{name}.")]
        if stacks or lists or not path:
            break
    if not (stacks or lists):
        return None
    tensors = {
        name: shape
        for name, shape in shapes.items()
        if (shape[:1] == (count,) or math.prod(shape) == count)
        and (name.rpartition(".")[0] in (*stacks, path) or name.startswith(f"{home}."))
    }
    inside = tuple(f"{name}." for name in lists[:1] or stacks)
    used = [
        n for n in trace.state_nodes if n.startswith(inside) and len(shapes.get(n, ())) >= 3 - bool(lists)
    ]
    if not used:
        return None
    added = [_state(part) for node in between if node.meta.get("operation") == "add" for part in node.args]
    has_sigmoid = any(node.meta.get("operation") == "sigmoid" for node in between)
    settings = vars(model.get_submodule(choice.meta["module"]))
    return Mixture(
        path=path,
        count=count,
        top_k=plain(_top_k(choice)),
        tensors=tensors,
        router=router,
        # Under a softmax, an expert changes the scores of the others even if it is never chosen.
        selection_bias=next((name for name in added if name in tensors and has_sigmoid), None),
        groups=settings.get("num_group") or settings.get("n_group") or 1,
        modules=lists[0] if lists else None,
        output=used[-1].removeprefix(inside[0]).partition(".")[2] if lists else used[-1],
        output_shape=shapes[used[-1]],
    )


def _is_list_of(module: nn.Module, count: int) -> bool:
    if not isinstance(module, nn.ModuleList) or len(module) != count:
        return False
    return len({tuple(parameter.shape for parameter in child.parameters()) for child in module}) == 1


def counting_attributes(trace: Trace, mixture: Mixture) -> Iterator[tuple[str, bool]]:
    """Yield each attribute that holds the number of experts or top-k, and whether it is top-k.

    They are those of the mixture's modules, of the modules around it, and of configs.
    """
    modules = dict(trace.modules)
    read = [_top_k(n) for n in trace.graph.nodes if n.meta.get("operation") == "topk"]
    origins = {origin.path for number in read if isinstance(origin := origin_of(number), Attribute)}
    for path, value in trace.numbers.items():
        owner, _, name = path.rpartition(".")
        is_inside = path.startswith(join(mixture.path, ""))
        if not (is_inside or owner not in modules or mixture.path.startswith(join(owner, ""))):
            continue
        is_router_size = path == mixture.router.removesuffix("weight") + "out_features"
        # Outside the mixture, a top-k may well be for sampling.
        names_top_k = _TOP_K.fullmatch(name) and (is_inside or re.search("expert|moe", name))
        if value == mixture.count and (_COUNT.fullmatch(name) or is_router_size):
            yield path, False
        elif value == mixture.top_k and "group" not in name and (names_top_k or path in origins):
            yield path, True

"""A hypothesis strategy for models with several paths. It writes their source, as a user would.

The trunk has three hidden layers. Each feature adds code at one of them, and the calls that run that code.
A list of blocks from `stacks` may follow the second layer.
"""

import copy
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
from hypothesis import strategies as st
from stacks import ARGUMENTS, first_block, stacks, write_stack
from stacks import METHODS as STACK_METHODS

import growkit
from growkit.steps.depth import Depth
from growkit.steps.lateral import Lateral

INPUTS = 5
KINDS = {"Deepen": growkit.Deepen, "Widen": growkit.Widen, "Lateral": Lateral, "Depth": Depth}
# What a side layer reads of the activation h, whose width is w; and how many numbers that is.
READS = {
    "all": ("h", lambda w: w),
    "twice": ("torch.cat([h, h.tanh()], 1)", lambda w: 2 * w),
    "with the input": ("torch.cat([x, h], 1)", lambda w: w + INPUTS),
    "half": ("h.chunk(2, 1)[1]", lambda w: w // 2),
    "by a literal": ("h.view(-1, {w})", lambda w: w),
    "by an attribute": ("h.view(-1, self.size{n})", lambda w: w),
    "normed": ("F.layer_norm(h, h.shape[1:])", lambda w: w),
}
# The argument or attribute, the test in the code, and what the caller does to pass it.
SWITCHES = {
    "flag": ("flag{n}=False", "", "flag{n}", "m(x, flag{n}=True)"),
    "number": ("task{n}=0", "", "task{n} == 2", "m(x, task{n}=2)"),
    "text": ("mode{n}='plain'", "", "mode{n} == 'side'", "m(x, mode{n}='side')"),
    "rate": ("rate{n}=0.0", "", "rate{n} > 0", "m(x, rate{n}=0.3)"),
    "optional": ("extra{n}=None", "", "extra{n} is not None", "m(x, extra{n}=x)"),
    "attribute": ("", "self.on{n} = False", "self.on{n}", "setattr(m, 'on{n}', True) or m(x)"),
    "value": ("", "", "x[:, {n}].mean() > 20", "m(x + 40 * (torch.arange(5) == {n}))"),
    "batch": ("", "", "x.shape[0] > {n} + 30", "m(x.repeat(6, 1)[: {n} + 31])"),
    "training": ("", "", "self.training", "m.train()(x)"),
    # No search finds this one, so only holding can keep it right.
    "obscure": ("key{n}=''", "", "key{n}[::-1].startswith('nepo')", "m(x, key{n}='open')"),
}
# What happens under a switch: the layers, and the code.
EFFECTS = {
    "head": ("self.side{n} = nn.Linear({r}, 3)", "return self.side{n}({read})"),
    "deep head": (
        "self.side{n} = nn.Sequential(nn.Linear({r}, 9), nn.Tanh(), nn.Linear(9, 3))",
        "return self.side{n}({read})",
    ),
    "adapter": ("self.side{n} = nn.Linear({r}, {w})", "h = h + self.side{n}({read})"),
    "gate": ("self.side{n} = nn.Parameter(torch.randn({w}))", "h = h * self.side{n}"),
}
BARE_EFFECTS = {
    "features": ("", "return h"),
    "literal": ("", "h = h + torch.ones({w})"),
    "softmax": ("", "h = h.softmax(1)"),
    "scale": ("", "h = h / h.shape[1] ** 0.5"),
}
# Code that always runs.
STAPLES = {
    "shared": ("self.side{n} = nn.Linear({w}, {w})", "h = self.side{n}(self.side{n}(h).tanh())"),
    "tied": ("self.side{n} = nn.Linear({w}, 7)", "h = h + self.side{n}(h).tanh() @ self.side{n}.weight"),
    "noted size": (
        "self.seen{n} = None",
        "self.seen{n} = self.seen{n} or h.shape[1]; h = h.view(-1, self.seen{n})",
    ),
    "noted table": (
        "self.seen{n} = {{}}",
        "h = h * self.seen{n}.setdefault(h.shape[1], torch.ones(h.shape[1]))",
    ),
    "cached": ("", "h = h.view(cells(h.shape[0], 1), -1)"),
    "closure": (
        "self.side{n} = nn.Linear({w}, {w}); self.call{n} = lambda h: self.side{n}(h)",
        "h = self.call{n}(h)",
    ),
}
# The layers, the method, and its call.
METHODS = {
    "embedding": ("", "def method{n}(self, x): return {prefix}", "m.method{n}(x)"),
    "second head": (
        "self.side{n} = nn.Linear({r}, 4)",
        "def method{n}(self, x): h = {prefix}; return self.side{n}({read})",
        "m.method{n}(x)",
    ),
    "decoder": ("", "def method{n}(self, h): return {suffix}", "m.method{n}(torch.randn(3, {w}))"),
    "sampler": (
        "",
        "def method{n}(self, count): h = torch.randn(count, self.size{n}); return {suffix}",
        "m.method{n}(4)",
    ),
    "other stem": (
        "self.side{n} = nn.Linear(13, {w})",
        "def method{n}(self, y): h = self.side{n}(y); return {suffix}",
        "m.method{n}(torch.randn(3, 13))",
    ),
    "outside": ("self.side{n} = nn.Linear({w}, 3)", "", "m.side{n}({outside})"),
}


def _choice(table):
    return st.sampled_from(sorted(table))


_features = st.one_of(
    st.tuples(_choice(SWITCHES), _choice(EFFECTS)),
    st.tuples(_choice(SWITCHES.keys() - {"obscure"}), _choice(BARE_EFFECTS)),
    st.tuples(st.just("always"), _choice(STAPLES)),
    st.tuples(st.just("method"), _choice(METHODS)),
)
_deepenings = st.tuples(
    st.just("Deepen"),
    st.fixed_dictionaries(
        {"blocks": st.integers(1, 3), "where": st.sampled_from(["even", "end", "stages", "the first"])}
    ),
)
_steps = st.one_of(_deepenings, st.sampled_from([("Widen", {"channels": 2}), ("Lateral", {}), ("Depth", {})]))


def _recipes(features, stack, steps):
    return st.fixed_dictionaries(
        {
            "widths": st.lists(st.integers(3, 20).map(lambda half: 2 * half), min_size=3, max_size=3),
            "features": st.lists(st.tuples(_features, st.integers(0, 2), _choice(READS)), **features),
            "is_used": st.booleans(),
            "stack": stack,
            # Lists of steps. The model is saved and loaded after each, if it has blocks.
            "growths": steps,
        }
    )


widenings = _recipes({"min_size": 1, "max_size": 3}, st.none(), st.just([[("Widen", {"channels": 2})]]))
deepenings = _recipes({"max_size": 1}, stacks, _deepenings.map(lambda step: [[step]]))
step_lists = _recipes(
    {"max_size": 1},
    stacks,
    st.lists(st.lists(_steps, min_size=1, max_size=3), min_size=1, max_size=2).filter(
        lambda growths: sum(map(len, growths)) > 1
    ),
)


def _chain(start, layers):
    for layer in layers:
        start = f"self.layer{layer}({start}).tanh()"
    return start


def write(recipe):
    """The source of a class, and an expression for each of its paths."""
    widths, features, stack = recipe["widths"], recipe["features"], recipe["stack"]
    sizes = [INPUTS, *widths]
    init = [f"self.layer{i} = nn.Linear({sizes[i]}, {sizes[i + 1]})" for i in range(3)]
    init += [f"self.head = nn.Linear({widths[2]}, 2)"]
    arguments, stages, methods, calls = ["x"], [[], [], []], [], ["m(x)", "m.train()(x)"]
    block = ""
    if stack:
        block, making, stages[1], stack_calls = write_stack(stack, widths[1])
        init, arguments, calls = init + making, arguments + ARGUMENTS, calls + stack_calls
        methods += STACK_METHODS.splitlines()
    for n, ((switch, effect), at, reading) in enumerate(features):
        read, count = READS[reading]
        w, prefix = widths[at], _chain("x", range(at + 1))
        names = {"n": n, "w": w, "r": count(w), "prefix": prefix, "outside": prefix.replace("self", "m")}
        names |= {"read": read.format(**names), "suffix": f"self.head({_chain('h', range(at + 1, 3))})"}
        layers, code, *call = (
            text.format(**names) for text in (EFFECTS | BARE_EFFECTS | STAPLES | METHODS)[effect]
        )
        init += [f"self.size{n} = {w}", layers]
        if switch == "method":
            methods.append(code)
        elif switch == "always":
            stages[at].append(code)
        else:
            argument, attribute, test, *call = (text.format(n=n) for text in SWITCHES[switch])
            arguments += [argument] * bool(argument)
            init.append(attribute)
            stages[at].append(f"if {test}: {code}")
        calls += call
    body = ["h = x", *(line for i in range(3) for line in (f"h = self.layer{i}(h).tanh()", *stages[i]))]
    lines = ["def __init__(self):", *(f"    {line}" for line in ["super().__init__()", *init])]
    lines += [
        f"def forward(self, {', '.join(arguments)}):",
        *(f"    {line}" for line in [*body, "return self.head(h)"]),
    ]
    head = "import functools, torch\nfrom torch import nn\nimport torch.nn.functional as F\n"
    head += "from torch.utils.checkpoint import checkpoint\n"
    head += f"cells = functools.lru_cache(lambda a, b: a * b)\n{block}class Model(nn.Module):\n"
    return head + "".join(f"    {line}\n" for line in (*lines, *methods)), calls


def _results(model, calls):
    x, results = torch.randn(6, INPUTS, generator=torch.Generator().manual_seed(7)).double(), []
    for call in calls:
        before = copy.copy(vars(model))
        torch.manual_seed(1)
        # New blocks would shift the draws that decide which blocks are dropped.
        with patch("torch.rand", lambda *shape: torch.full_like(torch.empty(*shape), 0.4)):
            results.append(eval(call, {"m": model.eval(), "x": x, "torch": torch}))
        vars(model).update({key: value for key, value in before.items() if key.startswith("on")})
    return results


def _learns(model, block):
    """Whether a backward pass moves a weight of the block: in train mode, unless that runs no block."""
    for call in ("m.train()(x)", "m.eval()(x)"):
        model.zero_grad()
        (output,) = _results(model, [call])
        (output * torch.randn_like(output)).sum().backward()
        blocks = {name: module for name, module in model.named_modules() if _is_block(module)}
        moved = [
            n for n, b in blocks.items() if any(p.grad is not None and p.grad.any() for p in b.parameters())
        ]
        if moved:
            break
    return block in moved


def _grown(model, recipe, build, folder):
    """Return the model after the recipe's growths, and the new blocks that can't learn."""
    x, dead = torch.randn(4, INPUTS, generator=torch.Generator().manual_seed(0)), []
    first = recipe["stack"] and first_block(recipe["stack"])
    for growth in recipe["growths"]:
        steps = []
        for kind, options in growth:
            is_named = options.get("where") == "the first"
            steps.append(KINDS[kind](**options | {"where": first or "even"} if is_named else options))
            first = first if kind != "Deepen" else None  # It may have a new name now.
        model = growkit.grow(model.eval(), x, steps)
        blocks = [name for name in growkit.report(model).layers if _is_block(model.get_submodule(name))]
        dead += [name for name in blocks if not _learns(model, name)]
        if recipe["stack"]:
            growkit.save(model, file := Path(folder, f"{len(list(Path(folder).iterdir()))}.safetensors"))
            model = growkit.load(file, model=build())
    return model, dead


def _is_block(module):
    return type(module).__name__ == "Block"


def outcome(recipe):
    """Grow with an example of the plain path alone, and compare on all paths.

    Return "right", "wrong", "dead" if a new block can't learn, or "refused: " and the reason.
    """
    source, calls = write(recipe)
    exec(source, namespace := {"__name__": "generated"})

    def build():
        torch.manual_seed(0)
        return namespace["Model"]().eval()

    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            expected, model = _results(build(), calls), build()
            if recipe["is_used"]:
                _results(model, calls)  # A model that has been used has its caches filled.
            try:
                grown, dead = _grown(model, recipe, build, folder)
            except growkit.GrowkitError as error:
                return f"refused: {error}"
            try:
                torch.testing.assert_close(_results(grown, calls), expected)
                torch.testing.assert_close(_results(model, calls), expected)
            except (RuntimeError, AssertionError):
                return "wrong"
            return "dead" if dead else "right"
    finally:
        torch.set_default_dtype(torch.float32)

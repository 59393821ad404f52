"""A hypothesis strategy for lists of blocks in many styles, as source for the models of `branching`."""

from hypothesis import strategies as st

NORM = "self.norm = nn.LayerNorm({w}, eps=1e-14)"
# A block's layers beside `up` and `down`, the input of its branch, and its result from the branch y.
BLOCKS = {
    "pre-norm": (NORM, "self.norm(h)", "h + y"),
    "post-norm": (NORM, "h", "self.norm(h + y)"),
    "no norm": ("", "h", "y + h"),
    "batch norm": ("self.norm = nn.BatchNorm1d({w}, momentum=0.0)", "h", "(h + self.norm(y)).relu()"),
    "layer scale": ("self.gain = nn.Parameter(torch.randn({w}))", "h", "h + self.gain * y"),
    "zero at the start": (
        "self.gain = nn.Parameter(torch.ones({w})); [p.data.zero_() for p in self.down.parameters()]",
        "h",
        "h + self.gain * y",
    ),
    "gated": ("self.gate = nn.Linear({w}, {w})", "h", "h + self.gate(h).sigmoid() * y"),
    "scaled by a buffer": ("self.register_buffer('scale', torch.rand(1) + 0.5)", "h", "(h + y) * self.scale"),
    "scaled by a weight": ("self.scale = nn.Parameter(torch.rand({w}) + 0.5)", "h", "h * self.scale + y"),
    "scaled by a number": ("self.scale = 1.25", "h", "(h + y) / self.scale"),
    "not residual": ("", "h", "y.tanh()"),
}
SIDE = "self.{name} = nn.Linear({w}, {w})"
ADDED = "y = y + self.{name}(h)"
# More that a block does: its layers, its code, and the calls of the model that run that code.
TRAITS = {
    "in_training": (SIDE, f"if self.training: {ADDED}"),
    "drop_path": ("", "if self.training: y = y * (torch.rand(len(h), 1) < 0.9) / (0.9 - 0.1 * self.rank)"),
    "context": (
        "self.{name} = nn.Linear(11, {w})",
        "if context is not None: y = y + self.{name}(context)",
        "m(x, context=torch.randn(len(x), 11))",
    ),
    "argument": (SIDE, f"if more: {ADDED}", "m(x, more=True)"),
    "attribute": (f"self.busy = False; {SIDE}", f"if self.busy: {ADDED}", "m.while_busy(x)"),
    "value": (SIDE, f"if len(h) and loud.mean() > 30: {ADDED}", "m(x + 50)"),
    # No search finds this one, so only a refusal is right.
    "obscure": (
        "self.{name} = nn.Sequential(nn.Linear({w}, {w}))",
        f"if key[::-1].startswith('nepo'): {ADDED}",
        "m(x, key='open')",
    ),
    "frozen": ("self.down.requires_grad_(False)", ""),
    "tied_up": ("self.up.weight = shared.setdefault('up', self.up.weight)", ""),
    "tied_down": ("self.down = shared.setdefault('down', self.down)", ""),
}
LIST = "self.blocks = nn.ModuleList(blocks)"
DICT = "self.blocks = nn.ModuleDict(zip(['a', 'b', 'c', 'd'], blocks))"
NUMBERED = "[setattr(self, f'block{{i + 1}}', block) for i, block in enumerate(blocks)]"
LOOP = "for block in self.blocks: h = block(h, *rest)"
# How the blocks are kept, how they are run, the name of the first, and other calls of the model.
HOLDERS = {
    "list": (LIST, LOOP, "blocks.0"),
    "sequential": ("self.blocks = nn.Sequential(*blocks)", LOOP, "blocks.0"),
    "backwards": (LIST, "for block in reversed(self.blocks): h = block(h, *rest)", "blocks.0"),
    "counted": (
        f"{LIST}; self.n = {{n}}",
        "for i in range(self.n): h = self.blocks[i](h, *rest)",
        "blocks.0",
    ),
    "literal count": (LIST, "for i in range({n}): h = self.blocks[i](h, *rest)", "blocks.0"),
    "dictionary": (DICT, "for block in self.blocks.values(): h = block(h, *rest)", "blocks.a"),
    "listed keys": (
        f"{DICT}; self.route = list(self.blocks)",
        "for name in self.route: h = self.blocks[name](h, *rest)",
        "blocks.a",
    ),
    "numbered": (
        f"{NUMBERED}; self.n = {{n}}",
        "for i in range(self.n): h = getattr(self, f'block{{i + 1}}')(h, *rest)",
        "block1",
    ),
    "numbered and listed": (f"{NUMBERED}; self.blocks = blocks", LOOP, "block1"),
    "called by name": (NUMBERED, "{by_name}", "block1"),
    "read midway": (LIST, "h = self._states(h, rest)[1]", "blocks.0"),
    "tapped": (
        f"{LIST}; self.tap = 1",
        "found = self._states(h, rest); h = found[self.tap] + found[-1]",
        "blocks.0",
    ),
    "with states": (
        LIST,
        "found = self._states(h, rest); h = found[-1]\nif states: return found",
        "blocks.0",
        "m(x, states=True)[-1]",
    ),
    "checkpointed": (
        LIST,
        "for block in self.blocks: h = checkpoint(block, h, *rest, use_reentrant=True)",
        "blocks.0",
    ),
    "layer drop": (
        LIST,
        "for block in self.blocks: h = h if self.training and torch.rand(()) < 0.1 else block(h, *rest)",
        "blocks.0",
    ),
    "run twice": (LIST, f"{LOOP}\n{LOOP}", "blocks.0"),
}
ARGUMENTS = ["context=None", "more=False", "key=''", "states=False"]
METHODS = """\
def _states(self, h, rest):
    return [h := block(h, *rest) for block in self.blocks]
def last_state(self, h):
    return self._states(h, (h, None, False, ''))[-1]
def while_busy(self, x):
    blocks = [module for module in self.modules() if type(module) is Block]
    for block in blocks: block.busy = True
    result = self(x)
    for block in blocks: block.busy = False
    return result"""

stacks = st.fixed_dictionaries(
    {
        "block": st.sampled_from(sorted(BLOCKS)),
        "traits": st.lists(st.sampled_from(sorted(TRAITS)), max_size=2, unique=True),
        "holder": st.sampled_from(sorted(HOLDERS)),
        "n": st.integers(2, 4),
    }
)


def first_block(stack):
    return HOLDERS[stack["holder"]][2]


def write_stack(stack, w):
    """The source of the class `Block`, the model's lines that make and run the blocks, and calls to check."""
    layers, given, result = BLOCKS[stack["block"]]
    traits = [[text.format(name=name, w=w) for text in TRAITS[name]] for name in stack["traits"]]
    init = [
        "super().__init__()",
        f"self.rank, self.up, self.down = rank, nn.Linear({w}, 6), nn.Linear(6, {w})",
    ]
    init += [layers.format(w=w), *(trait[0] for trait in traits)]
    init += ["for p in self.norm.parameters(): p.data.uniform_(0.5, 1.5)"] * ("norm" in layers)
    body = [f"y = self.down(self.up({given}).tanh())", *(trait[1] for trait in traits), f"return {result}"]
    lines = ["def __init__(self, rank, shared):", *(f"    {line}" for line in init)]
    lines += ["def forward(self, h, loud, context, more, key):", *(f"    {line}" for line in body)]
    by_name = "; ".join(f"h = self.block{i + 1}(h, *rest)" for i in range(stack["n"]))
    make, run, _, *calls = (text.format(n=stack["n"], by_name=by_name) for text in HOLDERS[stack["holder"]])
    return (
        "class Block(nn.Module):\n" + "".join(f"    {line}\n" for line in lines),
        [f"shared = {{}}; blocks = [Block(rank, shared) for rank in range({stack['n']})]", make],
        ["rest = x, context, more, key", *run.splitlines()],
        [*calls, *(call for trait in traits for call in trait[2:])],
    )

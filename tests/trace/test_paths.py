"""Growth keeps every path through a model, whether or not an example takes it."""

import collections
import dataclasses
import functools
import pickle
import types
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import Net, held_groups, mlp
from torch import nn
from torch.testing import assert_close

import growkit
from growkit import Example

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))


def widths(model):
    return [layer.out_features for layer in model.trunk if isinstance(layer, nn.Linear)]


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Sequential(*mlp(4, 11, 7), nn.Tanh()), nn.Linear(7, 2)

    def forward(self, x):
        return self.head(self.trunk(x))


class ByNumber(Base):
    def __init__(self):
        super().__init__()
        self.others = nn.ModuleList(nn.Linear(7, size) for size in (3, 5, 2, 3))

    def forward(self, x, task=None):
        return (self.head if task is None else self.others[task])(self.trunk(x))


class ByName(Base):
    def __init__(self):
        super().__init__()
        self.others = nn.ModuleDict({"age": nn.Linear(7, 1), "colour": mlp(7, 5, 3)})

    def forward(self, x, task="age"):
        return self.others[task](self.trunk(x)) + self.head(self.trunk(x)).sum()


class ByFlag(Base):
    def __init__(self):
        super().__init__()
        self.adapter, self.adapts = mlp(7, 3, 7), False

    def forward(self, x):
        hidden = self.trunk(x)
        return self.head(hidden + self.adapter(hidden) if self.adapts else hidden)

    def adapted(self, x):
        self.adapts = True
        try:
            return self(x)
        finally:
            self.adapts = False


class ByValue(Base):
    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(7, 2)

    def forward(self, x):
        return (self.rare if x.mean() > 50 else self.head)(self.trunk(x))


class BySize(Base):
    def __init__(self):
        super().__init__()
        self.many = nn.Linear(7, 2)

    def forward(self, x):
        return (self.many if x.shape[0] > 50 else self.head)(self.trunk(x))


class ByCondition(Base):
    def __init__(self):
        super().__init__()
        self.label = nn.Embedding(3, 7)

    def forward(self, x, label=None):
        return self.head(self.trunk(x) + (0 if label is None else self.label(label)))


class ByMethod(Base):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(7, 1)

    def evaluate(self, x):
        return self.value(self.trunk(x))


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (ByNumber, lambda m: m(X, 3)),
        (ByName, lambda m: m(X, task="colour")),
        (ByFlag, lambda m: m.adapted(X)),
        (ByValue, lambda m: m(X + 100)),
        (BySize, lambda m: m(X.repeat(9, 1))),
        (ByCondition, lambda m: m(X, torch.arange(8) % 3)),
        (ByMethod, lambda m: m.evaluate(X)),
    ],
)
@pytest.mark.parametrize("inplace", [False, True])
def test_a_layer_that_the_example_skips_is_reached_and_grows_along(make, call, inplace):
    expected = call(model := make().eval())
    grown = growkit.expand(model, X, 3, inplace=inplace, strict=True)
    assert (widths(grown), growkit.report(grown).unchanged) == ([14, 10], {})
    assert_close(call(grown), expected)


class Hidden(Base):
    def __init__(self, reads):
        super().__init__()
        self.secret, self.copies = nn.Linear(reads, 3), range(reads // 7)

    def forward(self, x, key=0.0):
        hidden = self.trunk(x)
        if str(key).endswith("25"):
            return self.secret(torch.cat([hidden for _ in self.copies], 1))
        return self.head(hidden)


@pytest.mark.parametrize("reads", [7, 21])
def test_what_an_unreached_layer_could_read_is_held_until_an_example_reaches_it(reads):
    model = Hidden(reads)
    grown = growkit.expand(model, X, 3)
    assert widths(grown) == [14, 7]
    assert_close(grown(X, 0.25), model(X, 0.25))
    assert "secret, which no example reaches" in held_groups(grown)["trunk.2"]
    assert "growkit.Example" in held_groups(grown)["trunk.2"]
    assert growkit.report(grown).unchanged == {"secret": "no path through the model reaches it"}
    freed = growkit.expand(model, [Example(X), Example((X, 0.25))], 3)
    assert widths(freed) == [14, 10]
    assert_close(freed(X, 0.25), model(X, 0.25))


def test_a_layer_that_only_the_user_calls():
    model = Base()
    model.projector = mlp(7, 5, 3)
    grown = growkit.expand(model, X, 3)
    assert (widths(grown), grown.projector[0].out_features) == ([14, 7], 8)
    assert_close(grown.projector(grown.trunk(X)), model.projector(model.trunk(X)))


def test_a_dead_layer_is_declared_with_an_example_of_its_own():
    model = Net(lambda m, x: m.trunk(x), trunk=mlp(4, 7, 2), dead=nn.Linear(7, 3))
    with pytest.raises(growkit.GrowkitError, match=r"Example\(\.\.\., method='dead'\)"):
        growkit.expand(model, X, 3)
    assert widths(growkit.expand(model, [Example(X), Example(torch.randn(1, 7), method="dead")], 3)) == [
        10,
        2,
    ]


def test_the_idle_head_of_a_backbone_grows_along():
    model = Net(lambda m, x: m.out(m.backbone.trunk(x)), backbone=Base(), out=nn.Linear(7, 3))
    grown = growkit.expand(model, X, 3)
    assert widths(grown.backbone) == [14, 10]
    assert_close(grown.backbone(X), model.backbone(X))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.size = mlp(4, 9, 5), mlp(5, 11, 4), 5

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z):
        return self.decoder(z)

    def forward(self, x):
        return self.decode(self.encode(x))


def test_codes_keep_their_size_unless_they_are_chosen():
    model, z = Autoencoder(), torch.randn(3, 5)
    grown = growkit.expand(model, X, 3)
    assert (grown.encoder[0].out_features, grown.decoder[0].out_features) == (12, 14)
    assert_close((grown.decode(z), grown.encode(X)), (model.decode(z), model.encode(X)))
    assert growkit.expand(model, X, 3, only="encoder.2").encode(X).shape == (8, 8)
    with pytest.raises(growkit.GrowkitError, match=r"input of decode\(\)"):
        growkit.expand(model, [Example(X), Example(z, method="decode")], 3, only="encoder.2")


def test_examples_are_stored_and_count_in_later_growths(tmp_path):
    model = Hidden(7)
    growkit.save(
        growkit.expand(model, [Example(X), Example(X, {"key": 0.25})], 3), tmp_path / "a.safetensors"
    )
    twice = growkit.expand(growkit.load(tmp_path / "a.safetensors", Hidden(7)), X, 3)
    assert widths(twice) == [17, 13]
    assert_close(twice(X, 0.25), model(X, 0.25))


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (lambda: [Example(X), X], "wrap each call"),
        (lambda: [Example(X), Example(X, method="nope")], r"nope\(\) does not run"),
        (lambda: Example(X, method=3), "method's name"),
        (lambda: [], "must be a tensor"),
    ],
)
def test_bad_examples(examples, message):
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.expand(Base(), examples(), 3)


def test_methods_that_act_are_never_run(tmp_path):
    class Busy(Base):
        def dump(self, x):
            torch.save(self.trunk(x), tmp_path / "dump")
            return x

        def shrink(self, x):
            self.head.weight.data.mul_(0.5)
            return self.head(self.trunk(x))

        def endless(self, x):
            while True:
                x = self.head(self.trunk(x)).repeat(1, 2)
                if x is None:
                    return x

    expected = (model := Busy())(X)
    grown = growkit.expand(model, X, 3)
    assert (list(tmp_path.iterdir()), widths(grown)) == ([], [14, 7])
    assert "method='dump'" in str(growkit.analyze(model, X))
    assert torch.equal(model(X), expected)


def test_new_classes_despite_a_method_with_a_softmax():
    class Probable(Base):
        def probabilities(self, x):
            return self.head(self.trunk(x)).softmax(1)

    assert growkit.expand(Probable(), X, 2, outputs=3).probabilities(X).shape == (8, 5)


def noisy(noise):
    return Net(
        lambda m, x: m.head(noise(m.trunk(x)) if m.training else m.trunk(x)),
        trunk=Base().trunk,
        head=nn.Linear(7, 2),
    )


@pytest.mark.parametrize(
    ("noise", "width"),
    [
        (lambda h: h + torch.randn_like(h), 10),
        (lambda h: F.dropout(h, 0.5), 10),
        (lambda h: h * torch.rand(h.shape), 10),
        (lambda h: h + torch.randn(len(h), 7), 7),
        (lambda h: h.softmax(1), 7),
    ],
)
def test_code_of_train_mode(noise, width):
    grown = growkit.expand(noisy(noise), X, 3, strict=True)
    assert (widths(grown), grown.train()(X).shape) == ([14, width], (8, 2))


def test_noise_in_eval_mode_stays_the_same_for_a_seed():
    model = Net(
        lambda m, x: m.head((h := m.trunk(x)) + torch.randn_like(h)), trunk=Base().trunk, head=nn.Linear(7, 2)
    )
    outputs = []
    for each in (model, growkit.expand(model, X, 3, strict=True)):
        torch.manual_seed(5)
        outputs.append(each(X))
    assert_close(*outputs)


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [Batch, lambda x: types.SimpleNamespace(x=x), lambda x: (collections.namedtuple("Pair", "x y")(x, 1),)],
)
def test_containers_of_tensors(pack):
    model = Net(lambda m, batch: m.layers(batch.x), layers=mlp(4, 5, 2))
    assert_close(growkit.expand(model, pack(X), 3).layers(X), model.layers(X))


TABLE = {}


@functools.lru_cache
def ones(count):
    return torch.ones(count, 1)


def test_nothing_of_a_trace_stays_in_a_cache():
    def forward(m, x):
        m.notes["sizes"].append(x.shape[0])
        m.state.last = x.size(1)
        hidden = TABLE.setdefault((x.shape[0], "key"), m.trunk[0].bias.new_ones(1)) * m.trunk(x)
        return m.head(hidden * ones(x.shape[0]))

    state = types.SimpleNamespace(last=None)
    model = Net(forward, trunk=Base().trunk, head=nn.Linear(7, 2), notes={"sizes": []}, state=state)
    growkit.analyze(model, X)
    assert (model.notes, state.last) == ({"sizes": []}, None)
    assert {type(size) for size, _ in TABLE} <= {int}
    assert widths(growkit.expand(model, X, 3)) == [14, 10]
    TABLE.clear()


def test_a_number_that_escaped_is_a_plain_one():
    escaped = []

    def forward(m, x):
        escaped.append(x.shape[0])
        return m.layers(x).view(escaped[0] // 4, -1)

    model = Net(forward, layers=mlp(4, 5, 2))
    growkit.analyze(model, X)
    assert growkit.expand(model, X, 3).layers[0].out_features == 8
    assert b"growkit" not in pickle.dumps(escaped)


def test_cached_values_are_computed_again():
    class Cached(Base):
        @functools.cached_property
        def scale(self):
            return self.trunk[2].bias.detach().exp()

        def forward(self, x):
            return self.head(self.trunk(x) * self.scale)

    expected = (model := Cached())(X)
    grown = growkit.expand(model, X, 3, strict=True)
    assert widths(grown) == [14, 10]
    assert_close(grown(X), expected)


def test_a_width_that_goes_through_numpy_is_held():
    model = Net(
        lambda m, x: m.head((h := m.trunk(x)) / numpy.sqrt(h.size(1))),
        trunk=Base().trunk,
        head=nn.Linear(7, 2),
    )
    assert widths(growkit.expand(model, X, 3, strict=True)) == [14, 7]


def closure(model):
    return lambda x: model.trunk(x)


def default(model):
    return lambda x, trunk=model.trunk: trunk(x)


def weak(model):
    reference = weakref.ref(model)
    return lambda x: reference().trunk(x)


def nested(model):
    return functools.partial(lambda run, x: run["it"](x), {"it": closure(model)})


class Indirect(Base):
    def __init__(self, bind):
        super().__init__()
        self.body = bind(self)

    def forward(self, x):
        return self.head(self.body(x))


@pytest.mark.parametrize("bind", [closure, default, weak, nested])
def test_a_copy_trains_its_own_weights(bind):
    grown = growkit.expand(model := Indirect(bind), X, 3)
    grown(X).sum().backward()
    assert widths(grown) == [14, 10]
    assert (
        [p.grad is None for p in model.parameters()]
        == [p.grad is not None for p in grown.parameters()]
        == [True] * 6
    )


def test_a_copy_that_would_use_the_original_is_refused():
    def bind(model):
        TABLE["model"] = model
        return lambda x: TABLE["model"].trunk(x)

    model = Indirect(bind)
    with pytest.raises(growkit.GrowkitError, match="inplace=True"):
        growkit.expand(model, X, 3, only="trunk.0")
    assert widths(growkit.expand(model, X, 3, inplace=True)) == [14, 10]
    TABLE.clear()


def test_hooks_follow_the_copy():
    model, seen = Base(), []
    model.kept = kept = {}
    model.trunk.register_forward_hook(lambda module, args, output: kept.update(hidden=output))
    model.head.register_forward_hook(lambda module, args, output: seen.append(output))
    model.head.weight.register_hook(lambda gradient: gradient * 0)
    model(X)
    grown = growkit.expand(model, X, 3)
    (result := grown(X)).sum().backward()
    assert (model.kept["hidden"].shape, grown.kept["hidden"].shape) == ((8, 7), (8, 10))
    assert seen[-1] is result
    assert not grown.head.weight.grad.any()


def test_a_gradient_mask_of_the_old_shape_is_refused():
    model = Base()
    model.head.weight.register_hook(lambda gradient: gradient * torch.ones(2, 7))
    with pytest.raises(growkit.GrowkitError, match=r"gradient hook on head\.weight"):
        growkit.expand(model, X, 3)

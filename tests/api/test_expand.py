"""The options of `expand`, and `analyze`."""

import copy
import pickle
import weakref

import networkx as nx
import pytest
import torch
from checks import dead_channels, output_difference, randomise
from support import Net, check_growth, held_groups, images, mlp, same_state, small_cnn
from torch import nn

import growkit
from growkit.models import ResNet18
from growkit.trace.lazy import LazyTensor


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_the_papers_parameter_counts():
    model, x = ResNet18(), images(1, 32, 1)
    assert count(model) == 11_172_810
    assert count(growkit.expand(model, x, 2)) == 11_306_380
    assert count(growkit.expand(model, x, strategy="lateral")) == 22_163_988


def test_analyze_lists_groups_as_components_of_a_graph():
    graph = growkit.analyze(small_cnn(), images())
    assert [(g.name, g.width, g.granularity, g.held is None) for g in graph.groups] == [
        ("0", 8, 1, True),
        ("3", 6, 1, True),
        ("7", 5, 0, False),
    ]
    assert {("0.weight", 0), ("1.running_var", 0), ("3.weight", 1)} <= set(graph.groups[0].members)
    assert nx.number_connected_components(graph.graph) == 3
    assert isinstance(graph.fx, torch.fx.Graph)
    graph.fx.lint()


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({"channels": 1}, (11, 21)),
        ({"ratio": 1.1}, (11, 22)),
        ({"ratio": 1.25}, (13, 25)),
        ({"channels": 1, "multiple_of": 8}, (16, 24)),
        ({"channels": 2, "only": "2"}, (10, 22)),
        ({"channels": 2, "skip": ["4"]}, (12, 20)),
        ({"channels": 2, "only": "[02]"}, (12, 22)),
    ],
)
def test_amounts_and_selection(options, widths):
    grown = growkit.expand(mlp(3, 10, 20, 2), torch.randn(4, 3), **options)
    assert (grown[0].out_features, grown[2].out_features) == widths


def test_the_report_shows_each_rounding():
    text = str(growkit.report(growkit.expand(mlp(3, 10, 2), torch.randn(4, 3), 1, multiple_of=8)))
    assert all(part in text for part in ("10 -> 16", "+1 to +6", "62 -> 98", "output of the model", "exact"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": 0}, "at least 1"),
        ({"channels": 1.5}, "whole number"),
        ({"channels": True}, "whole number"),
        ({"channels": 10**9}, "limit"),
        ({"channels": 5_000_000}, "GB"),
        ({"ratio": 1}, "above 1"),
        ({"ratio": float("nan")}, "finite"),
        ({}, "how much"),
        ({"channels": 1, "ratio": 2}, "not both"),
        ({"channels": 1, "init": "he"}, "unknown init"),
        ({"channels": 1, "only": "fc"}, "no layer matches"),
        ({"channels": 1, "skip": "*"}, "nothing can grow"),
        ({"channels": 1, "strategy": "depth"}, "takes no channels"),
        ({"channels": 1, "init": "gradmax"}, "batches"),
        ({"channels": 1, "example_inputs": torch.randn(4, 9)}, r"shape \[4, 9\]"),
        ({"channels": 1, "example_inputs": (4, 3)}, "must be a tensor"),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model = mlp(3, 4, 4, 2)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(growkit.GrowkitError, match=message):
        growkit.expand(model, **{"example_inputs": torch.randn(4, 3), "inplace": True, **options})
    assert same_state(model.state_dict(), state)


def test_a_single_layer_has_nothing_to_grow():
    with pytest.raises(growkit.GrowkitError, match="nothing can grow"):
        growkit.expand(nn.Linear(3, 2), torch.randn(4, 3), 1)


@pytest.mark.parametrize("init", ["preserve", "random", "split"])
def test_the_seed_decides_the_new_weights(init):
    model, x = small_cnn(), images()
    first, again, other = (
        growkit.expand(model, x, 3, init=init, seed=seed).state_dict() for seed in (1, 1, 2)
    )
    assert same_state(first, again)
    assert not same_state(first, other)


def test_random_changes_the_function_and_says_so():
    model, x = small_cnn().eval(), images()
    grown = growkit.expand(model, x, 3, init="random")
    assert output_difference(model, grown, x) > 0.01
    assert "not exact" in str(growkit.report(grown))


def test_split_copies_channels_and_shares_their_outgoing_weights():
    model = mlp(3, 4, 2)
    grown = check_growth(model, torch.randn(64, 3), channels=2, init="split")
    assert torch.equal(grown[0].weight[4:], model[0].weight[:2])
    torch.testing.assert_close(grown[2].weight[:, :2] + grown[2].weight[:, 4:], model[2].weight[:, :2])


def test_modes_stay_module_by_module_and_statistics_do_not_move():
    model = small_cnn().train()
    model[3].eval()
    grown = growkit.expand(model, images(batch=1), 2)
    assert [m.training for m in grown.modules()] == [m.training for m in model.modules()]
    assert (model.training, model[3].training, model[1].num_batches_tracked) == (True, False, 0)


def test_inplace_changes_the_model_itself():
    model = mlp(3, 4, 2)
    assert growkit.expand(model, torch.randn(4, 3), 2, inplace=True) is model
    assert model[0].out_features == 6


def test_a_grown_model_pickles_without_growkit():
    assert b"growkit." not in pickle.dumps(growkit.expand(mlp(3, 4, 2), torch.randn(4, 3), 2))


def test_an_auxiliary_head_that_runs_only_in_training():
    def forward(m, x):
        hidden = m.norm(m.body(x)).relu()
        return (m.head(hidden), m.aux(hidden)) if m.training else m.head(hidden)

    model = Net(forward, body=nn.Linear(3, 4), norm=nn.BatchNorm1d(4), head=nn.Linear(4, 2), aux=mlp(4, 5, 2))
    grown = growkit.expand(model, torch.randn(1, 3), 2)
    assert grown.aux[0].weight.shape == (7, 6)
    assert output_difference(model.train(), grown.train(), torch.randn(8, 3)) < 1e-6


def test_an_untouched_parameter_is_reported():
    model = Net(lambda m, x: m.used(x), used=mlp(3, 4, 2), spare=nn.Linear(5, 5))
    assert "spare.weight" in str(growkit.report(growkit.expand(model, torch.randn(4, 3), 2)))


def test_a_cache_of_derived_weights_does_not_go_stale():
    def forward(m, x):
        return m.out(m.a(x) * m.scale_cache.setdefault("cpu", m.scale.detach().exp()))

    model = Net(
        forward, a=nn.Linear(3, 4), scale=nn.Parameter(torch.randn(4)), out=nn.Linear(4, 2), scale_cache={}
    )
    x = torch.randn(4, 3)
    expected = model(x)
    torch.testing.assert_close(growkit.expand(model, x, 2)(x), expected)


def test_more_outputs_leave_the_old_ones_and_the_predictions():
    model, x = randomise(small_cnn(), images()), images(batch=32)
    grown = growkit.expand(model, x, outputs=3)
    assert (grown[0].out_channels, grown[7].out_features) == (8, 8)
    torch.testing.assert_close(grown(x)[:, :5], model(x))
    assert torch.equal(grown(x).argmax(1), model(x).argmax(1))


def test_more_inputs_are_ignored_until_trained():
    model, x = small_cnn().eval(), images(5)
    grown = growkit.expand(model, x[:, :3], 2, inputs=2)
    torch.testing.assert_close(grown(x), model(x[:, :3]))
    assert dead_channels(grown, x) == []


def test_outputs_behind_a_softmax_are_refused():
    with pytest.raises(growkit.GrowkitError, match="softmax"):
        growkit.expand(nn.Sequential(mlp(3, 4, 2), nn.Softmax(1)), torch.randn(4, 3), outputs=1)


@pytest.mark.parametrize("make", [small_cnn, lambda: nn.Sequential(nn.Flatten(), mlp(192, 6, 5))])
@pytest.mark.parametrize("strategy", ["lateral", "depth"])
@pytest.mark.parametrize("init", ["preserve", "random"])
def test_added_layers_train_and_reload(make, strategy, init, tmp_path):
    model, x = make().eval(), images()
    grown = growkit.expand(model, x, strategy=strategy, init=init)
    assert type(grown) is type(model)
    assert (output_difference(model, grown, x) < 1e-6) == (init == "preserve")
    added = [p for name, p in grown.named_parameters() if name not in model.state_dict()]
    optimizer = torch.optim.SGD(added, 0.01)
    for _ in range(2):
        grown(x).square().sum().backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in added)
    wider = growkit.expand(growkit.expand(grown, x, 2, strict=True), x, strategy=strategy)
    assert held_groups(growkit.expand(wider, x, 1)) == {}
    growkit.save(wider, tmp_path / "grown.safetensors")
    assert output_difference(grown, growkit.load(tmp_path / "grown.safetensors", make()), x) < 1e-5


def test_gradmax_gives_the_zero_side_a_larger_gradient():
    model, x = mlp(10, 8, 4), torch.randn(64, 10)
    labels = (x @ torch.randn(10, 4)).argmax(1)

    def gradient(**options):
        grown = growkit.expand(model, x, 3, **options)
        assert output_difference(model, grown, x) < 1e-6
        nn.functional.cross_entropy(grown(x), labels).backward()
        return grown[2].weight.grad[:, 8:].norm() / grown[0].weight[8:].norm()

    assert gradient(init="gradmax", batches=[(x, labels)]) > 1.5 * gradient()


class Snake(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x + x.sin() ** 2

    @staticmethod
    def backward(context, gradient):
        return gradient * (1 + (2 * context.saved_tensors[0]).sin())


class Reversal(nn.Module):
    def forward(self, x):
        return x.flip(1)


def test_a_registered_rule_lets_its_group_grow():
    def make():
        return nn.Sequential(mlp(3, 4, 5), Net(lambda m, x: Snake.apply(x)), nn.Linear(5, 2))

    check_growth(make(), torch.randn(8, 3), held=["0.2"])
    growkit.register_rule(Snake)(lambda operation: operation.elementwise())
    assert check_growth(make(), torch.randn(8, 3))[2].in_features == 8


def test_a_wrong_rule_is_caught_by_verification():
    growkit.register_rule(Reversal)(lambda operation: operation.elementwise())
    with pytest.raises(growkit.GrowkitError, match="not exact"):
        growkit.expand(
            nn.Sequential(nn.Linear(3, 5), Reversal(), nn.Linear(5, 2)), torch.randn(8, 3), 2, strict=True
        )


@pytest.mark.parametrize("scale", [0.01, 1, 30])
def test_rows_with_a_single_input_do_not_become_equal(scale):
    model = nn.Sequential(nn.Linear(1, 4), nn.Sigmoid(), nn.Linear(4, 1))
    rows = growkit.expand(model, scale * (1 + torch.rand(16, 1)), 24)[0].weight[4:].flatten()
    assert rows.sort().values.diff().min() > 1e-6 * rows.abs().max()


def test_growth_in_place_frees_each_old_weight_before_it_makes_the_next(monkeypatch):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    old, alive, load = [weakref.ref(layer.weight) for layer in model], [], LazyTensor.load_last

    def counted(tensor):
        alive.append(sum(weight() is not None for weight in old))
        return load(tensor)

    monkeypatch.setattr("growkit.pipeline.growth._LAZY_BYTES", 0)
    monkeypatch.setattr("growkit.trace.lazy.LARGE", 100)
    monkeypatch.setattr(LazyTensor, "load_last", counted)
    growkit.expand(model, torch.randn(8, 16), 4, inplace=True)
    assert alive == [4, 3, 2, 1]

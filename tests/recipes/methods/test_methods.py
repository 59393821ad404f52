"""Every method runs with every growth, and does what sets it apart."""

import pytest
import torch
from growkit.recipes.methods.ewc import fisher_diagonal
from growkit.recipes.paper.experiments import experiments
from growkit.recipes.scenarios.build import build_scenario
from growkit.recipes.training.configuration import methods, resolve
from growkit.recipes.training.machine import Machine
from growkit.recipes.training.scores import summarise
from growkit.recipes.training.trainer import Trainer
from torch import nn

import growkit
from growkit import recipes

TABLE_2 = next(experiment for experiment in experiments("paper") if experiment.key == "table2").rows


def rescored(folder):
    model = growkit.load(folder / "model.safetensors")
    return [(model(x).argmax(1) == y).double().mean().item() for x, y in recipes.load_test_sets(folder)]


def trainer(small, **settings):
    config = resolve({**small, **settings})
    return Trainer(config, build_scenario(config), Machine(torch.device("cpu")))


def snapshots(small, look, **settings):
    """What `look` sees at the start of each stage, by the stage's name, and at the end."""
    subject, seen = trainer(small, **settings), {}
    subject.run(lambda doing, *_: seen.get(doing) or seen.update({doing: [look(subject)]}))
    return {doing: value for doing, (value,) in seen.items()} | {"end": look(subject)}


def weights(subject):
    return {name: parameter.detach().clone() for name, parameter in subject.model.named_parameters()}


@pytest.mark.parametrize("row", TABLE_2)
def test_each_row_of_the_papers_table_learns_and_can_be_scored_again(run, row):
    settings = TABLE_2[row]
    result = run(**settings, epochs=4, strength=0.3, density=0.2)
    assert result["just_learned"] > 0.6
    assert rescored(result["folder"]) == pytest.approx(result["accuracy"][-1])
    if "growth" in settings:
        (growth,) = result["growth"]
        assert growth["params_before"] < growth["params_after"] == result["total_params"]
        assert settings["init"] == "random" or growth["after"] == growth["before"]
        assert (growth["after_warmup"] is None) == (not settings["warmup_epochs"])


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": method} for method in sorted(methods())),
        *({"method": "sparsegrow", "growth": growth, "bf16": True} for growth in ("lateral", "depth")),
        {"method": "sparsegrow", "batchnorm": "batch", "optimizer": "adamw", "deterministic": True},
        {"method": "ewc", "growth": "widen", "warmup_epochs": 1},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_the_resnet_runs_and_is_scored_in_both_batchnorm_modes(run, settings):
    tiny = {"tasks": 2, "epochs": 1, "train_size": 64, "test_size": 40, "samples": 16}
    result = run(**settings, **tiny, model="resnet18", width=2, channels_last=True)
    by_mode = result["batchnorm"]
    assert result["accuracy"] == by_mode[settings.get("batchnorm", "eval")]["accuracy"]
    assert by_mode["eval"]["accuracy"] != by_mode["batch"]["accuracy"]
    assert rescored(result["folder"]) == pytest.approx(by_mode["eval"]["accuracy"][-1])


def test_random_growth_forgets_at_once_and_a_warm_up_wins_it_back(run):
    (growth,) = run(method="sgd", growth="depth", init="random", grow_after=1, warmup_epochs=6, epochs=4)[
        "growth"
    ]
    assert growth["after"] < 0.4 < 0.9 < min(growth["before"], growth["after_warmup"])


def test_a_warm_up_trains_the_new_part_only(small):
    seen = snapshots(small, weights, method="sgd", growth="widen", warmup_epochs=1, weight_decay=0.01)
    before, after = (seen[f"task 2/3: {stage}"]["hidden.1.weight"] for stage in ("warm up", "finish"))
    assert torch.equal(before[:32, :32], after[:32, :32])
    assert not torch.equal(before[:, 32:], after[:, 32:])


@pytest.mark.parametrize(
    ("on", "off"),
    [
        ({"method": "ewc", "strength": 30, "epochs": 1}, {"strength": 0}),
        ({"method": "pre-dfkd", "strength": 1, "epochs": 8}, {"strength": 0}),
        ({"method": "sparsegrow-projected", "softness": 0.1, "epochs": 4}, {"softness": 1e6}),
        ({"method": "sparsegrow-routed", "density": 0.15, "epochs": 6}, {"method": "adaptcl"}),
        ({"method": "joint"}, {"method": "sgd"}),
    ],
    ids=lambda settings: settings.get("method", "off"),
)
def test_the_mechanism_is_what_keeps_old_tasks(run, on, off):
    with_it, without = (run(**settings, tasks=6, width=24) for settings in (on, on | off))
    assert with_it["bwt"] > without["bwt"] + 0.05


def test_lwf_stays_near_a_frozen_previous_model_on_the_new_data(small):
    def outputs(subject):
        return subject.model(subject.pixels(subject.scenario.tasks[1].test.images)).detach().softmax(1)

    def moved(strength):
        seen = snapshots(small, outputs, method="lwf", tasks=2, strength=strength, epochs=4)
        return (seen["end"] - seen["task 2/2: train"]).abs().mean()

    assert moved(5) < 0.5 * moved(0)


def test_pre_dfkd_trains_both_generators(small):
    def generators(subject):
        return [subject.method.parts[name][0].weight.clone() for name in ("novel", "memory")]

    seen = snapshots(small, generators, method="pre-dfkd", tasks=2)
    assert not any(map(torch.equal, seen["task 2/2: train"], seen["end"]))


def test_the_fisher_is_a_mean_of_squares_and_not_a_squared_mean():
    model, x, y = nn.Linear(3, 2), torch.randn(9, 3), torch.randint(2, (9,))
    gradients = [
        torch.autograd.grad(nn.functional.cross_entropy(model(x[i : i + 1]), y[i : i + 1]), model.weight)[0]
        for i in range(9)
    ]
    found = fisher_diagonal(model, [(x[:4], y[:4]), (x[4:], y[4:])])["weight"]
    torch.testing.assert_close(found, torch.stack(gradients).square().mean(0))


def test_the_fisher_grows_with_zeros(small):
    seen = snapshots(small, lambda subject: dict(subject.method.fisher), method="ewc", growth="widen")
    before, after = (seen[stage]["fc.weight"] for stage in ("task 2/3: grow", "task 3/3: train"))
    assert torch.equal(after, nn.functional.pad(before, (0, 2)))


@pytest.mark.parametrize(("method", "share"), [("packnet", 1 / 3), ("adaptcl", 0.2), ("sparsegrow", 0.2)])
def test_pruning_methods_give_a_task_its_share_and_freeze_it(small, method, share):
    seen = snapshots(small, weights, method=method)
    first, last = seen["task 2/3: train"]["hidden.0.weight"], seen["end"]["hidden.0.weight"]
    kept = first != 0
    assert kept.float().mean() == pytest.approx(share, abs=0.02)
    assert torch.equal(last[:32][kept], first[kept])
    assert len(last) == (34 if method == "sparsegrow" else 32)


def test_auto_growth_beats_the_same_start_without_it_and_keeps_to_its_budget(run, monkeypatch):
    # The router's vote would make up for networks that have no room.
    monkeypatch.setattr("growkit.sparse.router_fit._VOTES", (0.0,))
    many = {"method": "sparsegrow-routed", "tasks": 8, "width": 12, "density": 0.4, "epochs": 4, "lr": 0.1}
    grown, fixed, capped = run(**many), run(**many, growth="none"), run(**many, max_parameters=1500)
    assert grown["aac"] > fixed["aac"] + 0.15
    assert fixed["total_params"] < capped["total_params"] <= 1500 < grown["total_params"]
    assert all(growth["after"] == growth["before"] for growth in grown["growth"])


def test_the_metrics():
    matrix = [[0.9, 0.2, 0.1], [0.7, 0.8, 0.4], [0.5, 0.6, 1.0]]
    expected = {"aac": 0.7, "bwt": -0.3, "fwt": 0.15, "just_learned": 0.9}
    assert summarise(matrix, [0.0, 0.1, 0.2]) == pytest.approx(expected)


def test_capture_runs_the_same_steps_through_growth(run):
    plain, captured = (
        run(method="sparsegrow", schedule="constant", capture=on, lr=2**-5) for on in (False, True)
    )
    assert captured["accuracy"] == plain["accuracy"]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "method", [method for method in sorted(methods()) if method not in ("pre-dfkd", "er", "der++")]
)
@pytest.mark.parametrize("capture", [False, True])
def test_cuda_learns_what_the_cpu_does(run, method, capture):
    on_cuda = run(method=method, device="cuda", capture=capture, deterministic=True)
    assert on_cuda["aac"] == pytest.approx(run(method=method)["aac"], abs=0.1)


def test_real_mnist_is_learned_task_after_task(run, real_data):
    settings = {"width": 128, "train_size": 8000, "test_size": 1000, "epochs": 1, "lr": 0.01}
    result = run(method="sparsegrow", data_dir=str(real_data), **settings)
    assert min(result["accuracy"][task][task] for task in range(3)) > 0.8


@pytest.mark.parametrize(
    ("head", "moved"), [("all", list(range(10))), ("seen", [0, 1, 2, 3]), ("own", [2, 3])]
)
def test_only_the_classes_in_the_loss_are_trained(small, head, moved):
    seen = snapshots(
        small, weights, scenario="class-mnist", groups="0,1/2,3", tasks=2, method="sgd", head=head
    )
    changed = (seen["end"]["fc.weight"] != seen["task 2/2: train"]["fc.weight"]).any(1)
    assert changed.nonzero().flatten().tolist() == moved


@pytest.mark.parametrize(
    ("settings", "is_clipped"),
    [
        ({"model": "resnet18", "literal": True}, True),
        ({"model": "resnet18", "literal": True, "batchnorm": "batch"}, False),
        ({"model": "resnet18", "freeze_statistics": True}, False),
        ({"literal": True}, False),
    ],
)
def test_the_literal_methods_gradients_are_clipped_once_batchnorm_is_frozen(small, settings, is_clipped):
    method = trainer(small, **settings, method="sparsegrow", width=2).method

    def norm():
        for parameter in method.model.parameters():
            parameter.grad = torch.ones_like(parameter)
        method.before_step()
        return float(nn.utils.get_total_norm([parameter.grad for parameter in method.model.parameters()]))

    whole = norm()
    method.end_task(list)
    assert whole > 10
    assert norm() == pytest.approx(1 if is_clipped else whole, rel=1e-4)


@pytest.mark.parametrize(("width", "is_channels_last"), [(4, False), (8, True)])
def test_thin_strided_convolutions_never_see_channels_last_on_a_cpu(small, width, is_channels_last):
    tiny = {"tasks": 2, "epochs": 1, "train_size": 32, "test_size": 4}
    subject = trainer(small, **tiny, method="pre-dfkd", model="resnet18", width=width, channels_last=True)
    seen = set()
    subject.model.layer2[0].shortcut.register_forward_pre_hook(lambda _, x: seen.add(x[0].stride(1) == 1))
    subject.run()
    assert seen == {is_channels_last}


def test_later_tasks_may_have_a_lower_rate(small):
    seen = snapshots(small, weights, method="sgd", tasks=2, later_lr=1e-6)
    first, second, last = (
        seen[stage]["fc.weight"] for stage in ("task 1/2: train", "task 2/2: train", "end")
    )
    assert (last - second).norm() < 1e-4 * (second - first).norm()

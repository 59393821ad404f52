"""What `growkit reproduce` runs: the paper's tables and ablations, at its size and at one for a CPU."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

Settings = dict[str, Any]
SIZES = ("cpu", "paper")


@dataclass(frozen=True)
class Experiment:
    key: str
    title: str
    # What all rows share.
    protocol: Settings
    rows: dict[str, Settings]
    seeds: tuple[int, ...] = (0, 1, 2)
    # For each method, the settings that are tried on the validation split. The best serves all its rows.
    trials: dict[str, list[Settings]] = field(default_factory=dict)
    # What the page says under the table.
    note: str = ""


def _trials(scale: float) -> dict[str, list[Settings]]:
    """List each method's four trials: four learning rates, or two with two values of its own setting."""

    def grid(rates: tuple[float, ...], **own: tuple[float, ...]) -> list[Settings]:
        combinations = product([round(rate * scale, 6) for rate in rates], *own.values())
        return [dict(zip(("lr", *own), values, strict=True)) for values in combinations]

    return {
        "sgd": grid((0.001, 0.003, 0.01, 0.03)),
        "ewc": grid((0.003, 0.01), strength=(3.0, 30.0)),
        "lwf": grid((0.003, 0.01), strength=(0.1, 1.0)),
        "pre-dfkd": grid((0.003, 0.01), strength=(0.3, 3.0)),
        "packnet": grid((0.001, 0.003, 0.01, 0.03)),
        "adaptcl": grid((0.01, 0.03), density=(0.04, 0.07)),
        "sparsegrow": grid((0.01, 0.03), density=(0.04, 0.07)),
        "sparsegrow-routed": grid((0.03, 0.1), density=(0.04, 0.08)),
        "sparsegrow-projected": grid((0.03, 0.1), softness=(0.2, 1.0)),
        "joint": grid((0.003, 0.01, 0.03, 0.1)),
    }


def _grown(method: str, after: int, growth: str = "widen", init: str = "random", warmup: int = 0) -> Settings:
    return {"method": method, "growth": growth, "init": init, "grow_after": after, "warmup_epochs": warmup}


_NAMES = {"sgd": "SGD", "ewc": "EWC", "lwf": "LwF", "pre-dfkd": "PRE-DFKD"}
_PERMUTED: Settings = {"scenario": "permuted-mnist"}
_TABLE_3 = ("table3-freshstale", "table3-domainnet")
_STRATEGIES = {"LayExp": "widen", "LatConn": "lateral", "IDGrow": "depth"}
_OURS: dict[str, Settings] = {
    "SparseGrow-routed": {"method": "sparsegrow-routed"},
    "SparseGrow-projected": {"method": "sparsegrow-projected"},
}


def _strategies(after: int) -> dict[str, Settings]:
    return {
        f"SGD+{name}{suffix}": _grown("sgd", after, growth, init)
        for suffix, init in (("", "random"), (", exact", "preserve"))
        for name, growth in _STRATEGIES.items()
    }


def _table2(warmup: int) -> dict[str, Settings]:
    return {
        **{name: {"method": method} for method, name in _NAMES.items()},
        "PackNet": {"method": "packnet"},
        "AdaptCL": {"method": "adaptcl"},
        **_strategies(2),
        **{f"{name}+LayExp": _grown(method, 2) for method, name in _NAMES.items()},
        **{f"{name}+LayExp+ODInit": _grown(method, 2, warmup=warmup) for method, name in _NAMES.items()},
        "SparseGrow": _grown("sparsegrow", 2, warmup=warmup),
        "SparseGrow, exact": _grown("sparsegrow", 2, init="preserve", warmup=warmup),
        **_OURS,
        "Joint": {"method": "joint"},
    }


def _with_expansion(after: int, warmup: int) -> dict[str, Settings]:
    """The rows of Tables 3 and 4."""
    rows = {f"{name}+LayExp": _grown(method, after) for method, name in _NAMES.items()}
    return {**rows, "SparseGrow": _grown("sparsegrow", after, warmup=warmup), **_OURS}


def _figure7(epochs: int) -> dict[str, Settings]:
    one = {"tasks": 1, "epochs": epochs, "growth": "none"}
    return {
        "Dense": {**one, "method": "sgd"},
        "Sparse, 9% kept": {**one, "method": "sparsegrow", "density": 0.09},
        "Sparse, 3% kept": {**one, "method": "sparsegrow", "density": 0.03},
        "SparseGrow, 5 tasks": {"method": "sparsegrow", "tasks": 5, "density": 0.2},
    }


def _figure8(widths: tuple[int, int], warmup: int, channels: tuple[int, ...]) -> dict[str, Settings]:
    rows: dict[str, Settings] = {}
    for width in widths:
        rows[f"width {width}, no growth"] = {"method": "sparsegrow", "width": width, "growth": "none"}
        for count, after in [*product(channels, [2]), *product(channels[1:2], (1, 3, 4))]:
            grown = _grown("sparsegrow", after, warmup=warmup)
            rows[f"width {width}, +{count} after task {after}"] = {**grown, "width": width, "channels": count}
    return rows


def _tuned(
    table: str, protocol: Settings, scale: float, seeds: tuple[int, ...], warmup: int, network: str = ""
) -> Experiment:
    """One of the paper's tables on this protocol, with the trials' rates times `scale`."""
    title, tasks, rows = {
        "table1": ("Table 1", {**_PERMUTED, "tasks": 4}, {"SGD": {"method": "sgd"}, **_strategies(3)}),
        "table2": ("Table 2", {**_PERMUTED, "tasks": 12}, _table2(warmup)),
        "table3-freshstale": ("Table 3, FreshStale", {"scenario": "freshstale"}, _with_expansion(5, warmup)),
        "table3-domainnet": ("Table 3, DomainNet", {"scenario": "domainnet"}, _with_expansion(3, warmup)),
        "table4-mnist": ("Table 4, MNIST", {"scenario": "class-mnist"}, _with_expansion(3, warmup)),
        "table4-cifar": ("Table 4, CIFAR-10", {"scenario": "class-cifar10"}, _with_expansion(3, warmup)),
    }[table.removesuffix("-resnet")]
    trials = _trials(scale)
    for trial in (*trials["adaptcl"], *trials["sparsegrow"]) if table != "table2" else ():
        trial["density"] = round(3 * trial["density"], 2)
    return Experiment(table, title + network, {**protocol, **tasks}, rows, seeds, trials)


def _defaults() -> list[Experiment]:
    """The MLP on all of MNIST, with the settings that `growkit run` has unless told otherwise."""
    permuted, routed = {"scenario": "permuted-mnist", "model": "mlp"}, {"method": "sparsegrow-routed"}
    many: dict[str, Settings] = {
        "SparseGrow-routed, automatic growth": routed,
        "SparseGrow-routed, no growth": {**routed, "growth": "none"},
        "SparseGrow-routed, no growth, density 1/50": {**routed, "growth": "none", "density": 0.02},
    }
    fifty = {**permuted, "tasks": 50, "test_size": 500, "literal": True}
    twelve = {"SparseGrow": {"method": "sparsegrow"}, **_OURS, "SGD": {"method": "sgd"}}
    return [
        Experiment("permuted-12", "12 permuted domains", {**permuted, "tasks": 12}, twelve),
        Experiment(
            "class-mnist",
            "Class-incremental MNIST",
            {**permuted, "scenario": "class-mnist"},
            {"SparseGrow": {"method": "sparsegrow"}, **_OURS},
        ),
        Experiment(
            "ewc-10", "EWC on 10 permuted domains", {**permuted, "tasks": 10}, {"EWC": {"method": "ewc"}}
        ),
        Experiment("permuted-50", "50 permuted domains", fifty, many, (0,)),
    ]


def _resnets() -> list[Experiment]:
    """The paper's network, made narrow, with the settings that `growkit run` has unless told otherwise."""
    quick = {"model": "resnet18", "channels_last": True, "both_batchnorms": False, "probe_size": 100}
    narrow = {**quick, "width": 8, "batch_size": 64, "epochs": 2, "train_size": 2000, "test_size": 500}
    ours = {"SparseGrow": {"method": "sparsegrow"}, **_OURS}
    rivals: dict[str, Settings] = {
        "SparseGrow, literal": {"method": "sparsegrow", "literal": True},
        "SGD": {"method": "sgd"},
        "SGD, slower after task 1": {"method": "sgd", "lr": 0.1, "later_lr": 0.03},
    }
    cifar = {**quick, "width": 20, "epochs": 1, "train_size": 2000, "test_size": 400}
    replay_trials: list[Settings] = [
        {"lr": 0.03, "momentum": 0.0, "schedule": "constant"},
        {"lr": 0.01, "momentum": 0.9, "schedule": "decay"},
    ]
    return [
        Experiment(
            "class-mnist-resnet",
            "Class-incremental MNIST, narrow ResNet-18",
            {"scenario": "class-mnist", **narrow},
            {**ours, "ER": {"method": "er"}},
        ),
        Experiment(
            "permuted-resnet",
            "4 permuted domains, narrow ResNet-18",
            {"scenario": "permuted-mnist", **narrow, "tasks": 4},
            {**ours, **rivals},
            trials={"sgd": _trials(1)["sgd"]},
            note="Only SGD's rate is tuned here. The SparseGrow methods' defaults for this network came from "
            "about thirty trials on held-out training images, and the slower SGD's rates from two.",
        ),
        Experiment(
            "split-cifar10",
            "Split CIFAR-10 (JPEG), ResNet-18 of width 20",
            {"scenario": "split-cifar10", **cifar},
            {"SparseGrow-routed": _OURS["SparseGrow-routed"], "DER++": {"method": "der++"}},
            trials={"sparsegrow-routed": [{"lr": 0.03}, {"lr": 0.1}], "der++": replay_trials},
            note="Both see each of 2,000 images a task once, from scratch; a step of DER++ takes three "
            "batches through the network. The usual protocol has 10,000 images a task and 50 epochs or more, "
            "so these figures are far below the published ones: 0.649 for DER++ with 200 images, and 0.888 "
            "for CLOM, which stores none.",
        ),
    ]


def _cpu() -> list[Experiment]:
    small = {"batch_size": 64, "epochs": 2, "generator_width": 8, "samples": 500, "literal": True}
    mlp = {**small, "model": "mlp", "width": 256, "train_size": 10000, "test_size": 1000}
    resnet = {**mlp, "model": "resnet18", "width": 8, "train_size": 2000, "test_size": 300}
    resnet["channels_last"], three = True, (0, 1, 2)
    five = {**_PERMUTED, **mlp, "tasks": 5, "lr": 0.01, "density": 0.2}
    classes = _tuned("table4-mnist-resnet", resnet, 1, (0,), 1, ", narrow ResNet-18")
    return [
        *_resnets(),
        *_defaults(),
        *(_tuned(table, mlp, 1, three, 1, ", MLP") for table in ("table1", "table2", "table4-mnist")),
        Experiment("figure7", "Figure 7, MLP", {**_PERMUTED, **mlp, "lr": 0.03}, _figure7(8)),
        Experiment("figure8", "Figure 8, MLP", five, _figure8((256, 16), 1, (1, 2, 3, 8))),
        _tuned("table1-resnet", resnet, 3, three, 1, ", narrow ResNet-18"),
        replace(classes, rows={label: row for label, row in classes.rows.items() if label not in _OURS}),
        _tuned("table4-cifar", {**mlp, "width": 128, "train_size": 3000}, 0.3, three, 1, " subset, MLP"),
        *(_tuned(table, {**resnet, "image_size": 32}, 1, (0,), 1) for table in _TABLE_3),
    ]


def _paper() -> list[Experiment]:
    """The paper's network and what is known of its training; the rates are tuned around its 0.001."""
    network, seeds = {"model": "resnet18", "channels_last": True}, (5,)
    base = {**network, "epochs": 20, "batch_size": 64, "optimizer": "nesterov", "schedule": "constant"}
    base |= {"pixels": "signed", "image_size": 32}
    permuted = {**base, **_PERMUTED, "lr": 0.001}
    five = {**permuted, "tasks": 5, "density": 0.2}
    split = {**_OURS, "ER": {"method": "er"}, "DER++": {"method": "der++"}}
    return [
        *(
            _tuned(table, base, 0.3, seeds, 2)
            for table in ("table1", "table2", "table4-mnist", "table4-cifar")
        ),
        Experiment("figure7", "Figure 7", permuted, _figure7(20), seeds),
        Experiment("figure8", "Figure 8", five, _figure8((64, 4), 2, (1, 2, 3, 4)), seeds),
        *(
            Experiment(
                f"split-cifar{n}",
                f"Split CIFAR-{n}",
                {"scenario": f"split-cifar{n}", **network},
                split,
                seeds,
            )
            for n in (10, 100)
        ),
        *(_tuned(table, {**base, "image_size": 64}, 0.3, seeds, 2) for table in _TABLE_3),
    ]


def experiments(size: str) -> list[Experiment]:
    return _cpu() if size == "cpu" else _paper()

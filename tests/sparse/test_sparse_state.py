"""Saving, loading and exporting."""

import pickle

import pytest
import torch
from safetensors import safe_open
from sparse_support import KINDS, assert_same, convnet, network, preserved_bytes, sgd, task, train, weights

import growkit
from growkit.sources.loading import read_extras
from growkit.sources.saving import write_checkpoint

VARIANTS = {
    "ramp": lambda m: growkit.SparseGrow(m, sgd(m), 3e-3),
    "learned": lambda m: growkit.SparseGrow(m, sgd(m), 3e-3, threshold_mode="learned"),
    "density": lambda m: growkit.SparseGrow(m, sgd(m), density=0.2, ramp_steps=8),
    "routed": lambda m: growkit.RoutedSparseGrow(m, sgd(m), density=0.2, ramp_steps=8),
    "projected": lambda m: growkit.ProjectedSparseGrow(m, sgd(m)),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_state_saved_in_mid_task_goes_on_identically(variant, kind, tmp_path):
    build, shape = KINDS[kind]
    first, second = (VARIANTS[variant](build()) for _ in range(2))
    train(first, task(0, shape), 10)
    first.end_task([task(0, shape)])
    first.expand(task(0, shape)[0], 2)
    train(first, task(1, shape), 5)
    first.expand(task(1, shape)[0], 1)
    first.save(tmp_path / "state.safetensors")
    second.load(tmp_path / "state.safetensors")
    first.optimizer.state.clear()
    for sparse in (first, second):
        train(sparse, task(1, shape), 10)
        sparse.end_task([task(1, shape)])
    assert_same(weights(second.export()), weights(first.export()))
    assert_same(second.preserved, first.preserved)


def test_added_layers_are_trained_after_a_load(tmp_path):
    first, second = VARIANTS["ramp"](network()), VARIANTS["ramp"](network())
    first.preserve()
    first.expand(task(0)[0], strategy="lateral")
    first.save(tmp_path / "state.safetensors")
    second.load(tmp_path / "state.safetensors")
    train(second, task(0), 3)
    assert second.model[0].lateral.weight.any()
    assert preserved_bytes(second) == preserved_bytes(first)


def test_masks_cost_one_bit_a_weight_and_the_file_is_a_model_too(tmp_path):
    sparse, path = VARIANTS["density"](network()), tmp_path / "state.safetensors"
    train(sparse, task(0), 10)
    sparse.end_task()
    sparse.save(path)
    with safe_open(path, "pt") as file:
        names = file.keys()
        (mask,) = (file.get_tensor(key) for key in names if key.endswith("2.weight/preserved"))
    assert mask.nbytes * 8 == 32 * 32
    assert_same(weights(growkit.load(path, model=network())), weights(sparse.model))


def test_an_export_is_a_plain_model():
    sparse, data = VARIANTS["learned"](convnet()), task(0, (2, 4, 4))
    train(sparse, data, 20)
    sparse.end_task()
    plain = sparse.export()
    assert b"growkit" not in pickle.dumps(plain)
    assert_same(plain.eval()(data[0]), sparse.model.eval()(data[0]))
    plain.train()(data[0]).sum().backward()
    assert plain[8].bias.grad.all()
    assert not torch.equal(plain[1].running_mean, sparse.model[1].running_mean)


def newer(extras, notes):
    notes["sparse"]["version"] += 1


def cut_mask(extras, notes):
    extras["sparse/0.weight/preserved"] = extras["sparse/0.weight/preserved"][:-1]


def lose_thresholds(extras, notes):
    del extras["sparse/2.weight/threshold"]


def other_kind(extras, notes):
    notes["sparse"]["kind"] = "RoutedSparseGrow"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (newer, "upgrade"),
        (cut_mask, "does not fit"),
        (lose_thresholds, "damaged"),
        (other_kind, "saved by a RoutedSparseGrow"),
        (lambda extras, notes: notes.clear(), "no SparseGrow state"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(damage, message, tmp_path):
    saved, fresh, path = VARIANTS["ramp"](network()), VARIANTS["ramp"](network()), tmp_path / "a.safetensors"
    saved.expand(task(0)[0], 2)
    saved.save(path)
    extras, notes = read_extras(path)
    damage(extras, notes)
    write_checkpoint(saved.model, tmp_path / "b.safetensors", extras, notes)
    before = weights(fresh.model)
    with pytest.raises(growkit.GrowkitError, match=message):
        fresh.load(tmp_path / "b.safetensors")
    assert_same(weights(fresh.model), before)

"""SparseGrow's states, as a release stored them, open and go on as they did there."""

import pytest
import torch
from pin_continual import STATES, continuation, network, outputs
from releases import pinned
from safetensors.torch import load_file

import growkit


@pytest.mark.filterwarnings("ignore:almost no weight")
@pinned(*(f"states/{name}.safetensors" for name in STATES))
def test_a_state_from_mid_task_goes_on_with_the_same_results(path):
    _, seen = continuation(path.stem, path)
    expected = load_file(path.with_stem("expected"))
    torch.testing.assert_close(
        seen, {key: expected[f"{path.stem}/{key}"] for key in seen}, rtol=1e-3, atol=1e-4
    )


@pinned("states/*-exported.safetensors")
def test_an_exported_routed_model_predicts_the_same_and_saves_again(path, tmp_path):
    expected = load_file(path.with_stem("expected"))[f"{path.stem.removesuffix('-exported')}/continued"]
    growkit.save(model := growkit.load(path, network()), tmp_path / "again.safetensors")
    for loaded in (model, growkit.load(tmp_path / "again.safetensors", network())):
        torch.testing.assert_close(outputs(loaded), expected, rtol=1e-4, atol=1e-5)

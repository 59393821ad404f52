"""What release 0.1 stored opens, and goes on as it did there. tools/pin_continual.py made the files."""

import pytest
import torch
from pin_continual import STATES, STATES_FOLDER, continuation, network, outputs
from safetensors.torch import load_file

import growkit

EXPECTED = load_file(STATES_FOLDER / "expected.safetensors")


@pytest.mark.filterwarnings("ignore:almost no weight")
@pytest.mark.parametrize("name", STATES)
def test_a_state_from_mid_task_goes_on_with_the_same_results(name):
    _, seen = continuation(name, STATES_FOLDER / f"{name}.safetensors")
    torch.testing.assert_close(seen, {key: EXPECTED[f"{name}/{key}"] for key in seen}, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["routed", "routed-inherit"])
def test_an_exported_routed_model_predicts_the_same_and_saves_again(name, tmp_path):
    model = growkit.load(STATES_FOLDER / f"{name}-exported.safetensors", network())
    growkit.save(model, tmp_path / "again.safetensors")
    for loaded in (model, growkit.load(tmp_path / "again.safetensors", network())):
        torch.testing.assert_close(outputs(loaded), EXPECTED[f"{name}/continued"], rtol=1e-4, atol=1e-5)

"""`new_entries` and `freeze_old`."""

import pytest
import torch
from checks import randomise
from support import Net, images, mlp, small_cnn
from sweep_transformers import tiny
from torch import nn

import growkit


def residual():
    blocks = (Net(lambda m, x: x + m.branch(x), branch=mlp(5, 4, 5)) for _ in range(2))
    return nn.Sequential(*small_cnn(), nn.Sequential(*blocks), nn.Linear(5, 3))


GROWTHS = {
    "widen": lambda model, x, **options: growkit.expand(model, x, 2, **options),
    "lateral": lambda model, x, **options: growkit.expand(model, x, strategy="lateral", **options),
    "depth": lambda model, x, **options: growkit.expand(model, x, strategy="depth", **options),
    "blocks": lambda model, x, **options: growkit.deepen(model, x, 2, **options),
}


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def check_only_new_entries_moved(model, before):
    masks, moved = growkit.new_entries(model), 0
    for name, tensor in model.state_dict().items():
        is_new = masks.get(name, torch.zeros_like(tensor, dtype=torch.bool))
        assert torch.equal(tensor[~is_new], before[name][~is_new]), name
        moved += int((tensor != before[name]).sum())
    assert moved > 0.5 * sum(int(mask.sum()) for mask in masks.values())


@pytest.mark.parametrize("kind", GROWTHS)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_old_entries_stay_under_weight_decay(kind, is_loaded, tmp_path):
    model, x = randomise(residual(), images()), images()
    grown = GROWTHS[kind](model, x)
    if is_loaded:
        growkit.save(grown, tmp_path / "grown.safetensors")
        grown = growkit.load(tmp_path / "grown.safetensors", residual())
    masks = growkit.new_entries(grown)
    assert sum(int((~mask).sum()) for mask in masks.values()) == sum(p.numel() for p in model.parameters())
    optimizer, before = torch.optim.AdamW(grown.parameters(), 0.01, weight_decay=0.5), state_of(grown)
    growkit.freeze_old(grown, optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        grown.train()(x).square().sum().backward()
        optimizer.step()
    check_only_new_entries_moved(grown, before)
    old = [p for name, p in grown.named_parameters() if not masks[name].any()]
    assert old and all(p.grad is None and p not in optimizer.state for p in old)


def test_a_second_growth_trains_its_own_entries():
    model, x = residual(), images()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
    for kind in ("blocks", "widen"):
        GROWTHS[kind](model, x, optimizer=optimizer, inplace=True)
        growkit.freeze_old(model, optimizer)
        before = state_of(model)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        check_only_new_entries_moved(model, before)


def test_in_the_transformers_trainer_after_from_pretrained(tmp_path):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    growkit.save(growkit.expand(tiny("LlamaForCausalLM"), ids := torch.arange(8)[None], 8), tmp_path / "wide")
    growkit.freeze_old(model := AutoModelForCausalLM.from_pretrained(tmp_path / "wide"))
    before = state_of(model)
    settings = TrainingArguments(
        tmp_path, max_steps=3, weight_decay=0.5, report_to=[], save_strategy="no", use_cpu=True
    )
    Trainer(model, settings, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}] * 4).train()
    check_only_new_entries_moved(model, before)


def test_in_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = growkit.expand(small_cnn(), images(), 2)
            growkit.freeze_old(self.network)

        def training_step(self, batch):
            return self.network(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, weight_decay=0.5)

    before = state_of((module := Module()).network)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_steps=3, accelerator="cpu", **quiet).fit(
        module, torch.utils.data.DataLoader(images(batch=12), 4)
    )
    check_only_new_entries_moved(module.network, before)


def test_a_model_that_has_not_grown():
    with pytest.raises(growkit.GrowkitError, match="not been grown"):
        growkit.freeze_old(small_cnn())

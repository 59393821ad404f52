"""SparseGrow inside other people's loops, and on other people's models."""

import pytest
import torch
from sparse_support import network, preserved_bytes, score, sgd, task, train
from torch import nn

import growkit


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["ramp", "learned"])
def test_inside_a_lightning_module(mode):
    lightning = pytest.importorskip("lightning")

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.sparse = network(), None

        def configure_optimizers(self):
            if self.sparse is None:
                self.sparse = growkit.SparseGrow(self.net, sgd(self.net), 3e-3, threshold_mode=mode)
            return self.sparse.optimizer

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1]) + self.sparse.penalty()

    def fit(data):
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=6, gradient_clip_val=1.0, **quiet)
        trainer.fit(learner, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 32))

    learner = Learner()
    fit(task(0))
    learner.sparse.end_task()
    assert learner.sparse.keep_ratio() < 0.9
    kept = preserved_bytes(learner.sparse)
    learner.sparse.expand(task(0)[0], 4)
    fit(task(1))
    assert preserved_bytes(learner.sparse) == kept
    assert score(learner.net, task(1)) > 0.9


def test_under_torch_compile():
    model = network()
    sparse = growkit.SparseGrow(torch.compile(model, backend="aot_eager"), sgd(model))
    sparse.preserve(0.5)
    kept = preserved_bytes(sparse)
    train(sparse, task(0), 2)
    sparse.expand(task(0)[0], 4)
    train(sparse, task(0), 30)
    assert preserved_bytes(sparse) == kept
    assert score(model, task(0)) > 0.9


def test_a_language_model_with_tied_weights():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(30, (4, 8))
    sparse = growkit.SparseGrow(model, torch.optim.AdamW(model.parameters(), 0.01))
    sparse.preserve(0.5)
    kept = preserved_bytes(sparse)
    sparse.expand(tokens, 8)
    assert len(sparse.thresholds["transformer.h.0.mlp.c_fc.weight"]) == 72
    losses = []
    for _ in range(20):
        losses.append(model(tokens, labels=tokens).loss + sparse.penalty())
        sparse.optimizer.zero_grad()
        losses[-1].backward()
        sparse.optimizer.step()
    assert losses[-1] < losses[0] - 0.1
    assert preserved_bytes(sparse) == kept

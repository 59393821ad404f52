"""A tiny Llama, and its run under a growth schedule in each trainer."""

from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch.nn.parallel import DistributedDataParallel

import growkit

STEPS, STAGES = 20, {0: 0.25, 0.25: 0.5, 0.5: 1}
IDS = torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def in_trainer(folder, resume=None):
    model = llama()
    settings = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        ddp_find_unused_parameters=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": ids, "labels": ids} for shift in range(4) for ids in IDS.roll(shift, 1)]
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    growkit.GrowthSchedule(model, IDS, stages=STAGES).attach(trainer)
    trainer.train(resume and str(Path(folder).with_name("whole") / f"checkpoint-{resume}"))
    return model


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def forward(self, ids):
        return self.model(ids, labels=ids).loss

    def training_step(self, batch, index):
        return self(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]


def in_lightning(folder, resume=None, **options):
    module = Module()
    trainer = lightning.Trainer(
        max_epochs=STEPS,
        accumulate_grad_batches=2,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[EMAWeightAveraging(decay=0.5), ModelCheckpoint(folder, "{step}", save_top_k=-1)],
        **options,
    )
    growkit.GrowthSchedule(module.model, IDS, stages=STAGES).attach(trainer)
    batches = torch.utils.data.DataLoader(torch.cat([IDS, IDS.flip(1)])[: 2 * trainer.world_size])
    trainer.fit(module, batches, ckpt_path=resume and Path(folder).with_name("whole") / f"step={resume}.ckpt")
    return module.model  # With the averaged weights.


def in_plain_loop(rank):
    model = DistributedDataParallel(llama())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = growkit.GrowthSchedule(model, IDS, STEPS, stages=STAGES)
    for step in range(STEPS):
        schedule.begin_step(step, optimizer)
        model(IDS[rank, None], labels=IDS[rank, None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.module


def in_every_loop(rank, folder):
    models = [
        in_plain_loop(rank),
        in_trainer(folder / "trainer"),
        in_lightning(folder / "lightning", strategy="ddp", devices=2),
    ]
    return [model.state_dict() for model in models]

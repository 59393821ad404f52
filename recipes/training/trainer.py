"""The one trainer.

Each stage seeds its own randomness, so a resumed run repeats exactly what an unbroken one does.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from growkit.recipes.config.files import VERSION
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import DivergedError, RunError
from growkit.recipes.opening import Start
from growkit.recipes.scenarios.tasks import Scenario, Split
from growkit.recipes.training.configuration import methods
from growkit.recipes.training.loop import train
from growkit.recipes.training.machine import Machine
from growkit.recipes.training.method import Batches, Method, Setup
from growkit.recipes.training.networks import build_network, takes_channels_last
from growkit.recipes.training.optimizers import learning_rate, load_optimizer_state, optimizer_state
from growkit.recipes.training.scores import Scorer, batches, sampled, summarise
from growkit.recipes.training.stages import Stage, stages
from torch import nn

from growkit.api.freezing import new_entries
from growkit.apply.tensors import seeded
from growkit.errors import refusing
from growkit.progress import Listener
from growkit.sources.loading import load_into
from growkit.sources.saving import write_checkpoint
from growkit.sparse.frozen import FrozenEntries
from growkit.store.run_note import NOTE

_AUTO_BUDGET = 8


class Trainer:
    def __init__(
        self, config: Config, scenario: Scenario, machine: Machine, checkpoint: Path | None = None
    ) -> None:
        """Starts from `checkpoint` if that exists, and writes it after each epoch."""
        torch.manual_seed(config.seed)
        images = scenario.tasks[0].unpermuted_train.images[:2]
        self._build = partial(build_network, config, scenario.loader()(images), scenario)
        model = self._build()
        if config.channels_last and takes_channels_last(model, machine.device):
            machine = replace(machine, layout=torch.channels_last)
        self.config, self.scenario, self.machine, self.checkpoint = config, scenario, machine, checkpoint
        self.pixels = scenario.loader(machine.device, machine.layout)
        self.example, self.model = self.pixels(images), self._placed(model)
        self.budget = config.max_parameters or _AUTO_BUDGET * self._size()
        self.record: dict[str, Any] = {"position": 0, "seconds": 0.0, "epochs": [], "growth": []}
        self._training_data = lru_cache(1)(lambda task: machine.place(self.method.training_data(task)))
        if checkpoint is not None and checkpoint.exists():
            self._resume(checkpoint)
        else:
            self.method = self._make_method(resumes=False)
        self.stages = stages(config, len(scenario.tasks), self.method.epochs, self.method.grows_first)
        self.scorer = Scorer(self.method)
        self._report: Callable[..., None] = lambda _: None

    def _placed(self, model: nn.Module) -> nn.Module:
        for tensor in (*model.parameters(), *model.buffers()):
            layout = self.machine.layout if tensor.ndim == 4 else torch.contiguous_format
            # Always a copy: other strides, or a mapped file's alignment, would round otherwise.
            tensor.data = tensor.data.to(self.machine.device, memory_format=layout, copy=True)
        return model

    def _fresh_model(self) -> nn.Module:
        return self._placed(self._build())

    def _make_method(self, resumes: bool) -> Method:
        torch.manual_seed(self.config.seed)
        parts = (self.scenario, self.model, self.machine, self.pixels, self.example, self._fresh_model)
        return methods()[self.config.method](Setup(self.config, *parts, resumes))

    def _resume(self, checkpoint: Path) -> None:
        extras, notes = load_into(self.model, checkpoint)
        if notes.get("run_version") not in range(1, VERSION + 1):
            raise RunError(
                f"{checkpoint} is not a run's checkpoint of version {VERSION} or less; upgrade growkit"
            )
        self._placed(self.model)
        self.method = self._make_method(resumes=True)
        with refusing(RunError, f"{checkpoint} is damaged"):
            self.method.load_state(extras, notes)
            load_optimizer_state(self.method.optimizer, self.model, extras, "optimizer")
            self.record = notes["record"]

    def _save(self) -> None:
        if self.checkpoint is None or self.machine.rank:
            return
        extras, notes = self.method.state()
        following = self.stages[self.record["position"]]
        if following.epoch:
            extras |= optimizer_state(self.method.optimizer, self.model, "optimizer")
        write_checkpoint(
            self.model, self.checkpoint, extras, {**notes, "run_version": VERSION, "record": self.record}
        )

    def save_model(self, path: Path) -> None:
        """Write the final model with its classes and preprocessing, so that it can be used alone."""
        model = self.method.final_model()
        parts: Any = getattr(model, "checkpoint_parts", lambda: (model, {}, {}))
        network, extras, notes = parts()
        start = Start(classes=self.scenario.classes, preprocessing=self.scenario.preprocessing)
        write_checkpoint(network, path, extras, {**notes, NOTE: start.model_dump(exclude_none=True)})

    def run(self, progress: Listener = lambda *_: None) -> dict[str, Any]:
        record, total = self.record, sum(stage.kind in ("train", "warm_up") for stage in self.stages)
        while record["position"] < len(self.stages):
            stage, began = self.stages[record["position"]], time.perf_counter()
            doing = f"task {stage.task + 1}/{len(self.scenario.tasks)}: {stage.kind.replace('_', ' ')}"
            self._report = lambda part, doing=doing: progress(doing, len(record["epochs"]) + part, total)
            self._report(0)
            torch.manual_seed(seeded(self.config.seed, *stage).initial_seed())
            getattr(self, f"_{stage.kind}")(stage)
            record["position"] += 1
            record["seconds"] += time.perf_counter() - began
            # A method without epochs does a task's work when it finishes.
            has_worked = stage.kind in (("train", "warm_up") if total else ("finish",))
            if has_worked and record["position"] < len(self.stages):
                self._save()
        return self._result()

    def _size(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def _sample(self, task: int, count: int) -> Batches:
        chosen = sampled(self._training_data(task), count, self.method.needs_every_class)
        size = 256 if self.scenario.preprocessing else self.config.batch_size
        return list(batches(chosen, self.pixels, size))

    def _probe(self, task: int) -> list[float]:
        return self.scorer.probe(task, len(self.record["accuracy"][self.scorer.modes[0]]))

    def _start(self, stage: Stage) -> None:
        self.record["untrained"] = self.scorer.rows(self.model)
        self.record["accuracy"] = {mode: [] for mode in self.scorer.modes}

    def train_epoch(self, data: Split, stage: Stage, epochs: int) -> float:
        """Return the mean loss. Batches are all alike; the images that are left over sit the epoch out."""
        config, method, machine = self.config, self.method, self.machine
        size = min(config.batch_size, len(data) - len(data) % machine.world)
        steps = len(data) // size
        method.begin_epoch(stage.task, stage.epoch if stage.kind == "train" else None, steps * epochs)
        method.network = (method.network or machine.wrap(self.model)).train()
        order = torch.randperm(len(data))[: steps * size].view(steps, size)[:, machine.rank :: machine.world]
        rates = (learning_rate(config, stage.task, (stage.epoch + n / steps) / epochs) for n in range(steps))
        chosen = (data[rows] for rows in order.contiguous().to(data.images.device))
        plan = ((rate, batch.images, batch.labels) for rate, batch in zip(rates, chosen, strict=True))
        is_frozen = stage.kind == "warm_up" and not method.warms_up_whole
        old = {name: ~new for name, new in new_entries(self.model).items()} if is_frozen else {}
        with closing(FrozenEntries(self.model, old, batched=True)):
            for done, total in enumerate(train(method, plan, machine, config.capture), 1):  # noqa: B007
                self._report(done / steps)
        return machine.mean(total) / steps

    def _train(self, stage: Stage) -> None:
        is_warmup, data = stage.kind == "warm_up", self._training_data(stage.task)
        epochs = self.config.warmup_epochs if is_warmup else self.method.epochs
        if not stage.epoch:
            self.method.optimizer.state.clear()
        if self.config.head != "all":
            covered = self.scenario.tasks[0 if self.config.head == "seen" else stage.task : stage.task + 1]
            labels = [data.labels.cpu(), *(task.classes for task in covered)]
            self.method.classes = torch.cat(labels).unique().to(self.machine.device)
        loss = self.train_epoch(data, stage, epochs)
        if not math.isfinite(loss) or not all(p.sum().isfinite() for p in self.model.parameters()):
            raise DivergedError(
                f"the loss became NaN or infinite in task {stage.task + 1}, epoch {stage.epoch + 1}; the "
                "last checkpoint is kept. Start a run with a lower lr or strength"
            )
        self.machine.share(self.model.buffers())
        self.machine.check_same(self.model.parameters())
        scores, sparse = self._probe(stage.task), self.method.sparse
        entry = {"task": stage.task + 1, "warmup": is_warmup, "loss": loss, "accuracy": scores[-1]}
        self.record["epochs"].append(
            {**entry, "average": fmean(scores), "keep_ratio": sparse.keep_ratio() if sparse else 1.0}
        )

    def _warm_up(self, stage: Stage) -> None:
        self._train(stage)
        self.record["growth"][-1]["after_warmup"] = self.record["epochs"][-1]["average"]
        self._note_first_layer("after_warmup")

    def _finish(self, stage: Stage) -> None:
        self.method.end_task(partial(self._sample, stage.task, self.config.samples))
        for mode, row in self.scorer.rows(self.method.predictor()).items():
            self.record["accuracy"][mode].append(row)
        if self.record["growth"] and self.record["growth"][-1]["task"] == stage.task:
            self._note_first_layer("after_next_task")

    def _make_room(self, stage: Stage) -> None:
        self.method.sparse.auto_expand(self._sample(0, 32)[0][0], self.budget)
        self._placed(self.model)

    def _grow(self, stage: Stage) -> None:
        config, size = self.config, self._size()
        if config.growth == "auto" and not self.method.sparse.shortages():
            return
        before, example = fmean(self._probe(stage.task)), self._sample(stage.task, 32)[0][0]
        self.method.optimizer.state.clear()
        self.method.network = None
        if config.growth == "auto":
            reports = self.method.sparse.auto_expand(example, self.budget)
        else:
            amount = (
                {"channels": config.channels} if config.growth == "widen" else {"strategy": config.growth}
            )
            reports = [self.method.grow(example, init=config.init, seed=config.seed, **amount)]
        if reports:
            self._placed(self.model)
            self.record["growth"].append(
                {
                    "task": stage.task + 1,
                    "params_before": size,
                    "params_after": self._size(),
                    "widths": {
                        g.name: g.after for report in reports for g in report.groups if g.after != g.before
                    },
                    "before": before,
                    "after": fmean(self._probe(stage.task)),
                    "after_warmup": None,
                    "first_layer": {},
                }
            )
            self._note_first_layer("after")

    def _note_first_layer(self, moment: str) -> None:
        """Record the last old and the last new weights of the first layer, for the paper's Figure 6."""
        if self.config.growth == "widen":
            name, weight = next((n, p.detach()) for n, p in self.model.named_parameters() if p.ndim > 1)
            is_new = new_entries(self.model)[name]
            values: Sequence[float] = torch.cat([weight[~is_new][-32:], weight[is_new][-18:]]).tolist()
            self.record["growth"][-1]["first_layer"][moment] = [float(f"{value:.3g}") for value in values]

    def _result(self) -> dict[str, Any]:
        record, tasks = self.record, self.scenario.tasks
        by_mode = {
            mode: {**summarise(matrix, record["untrained"][mode]), "accuracy": matrix}
            for mode, matrix in record["accuracy"].items()
        }
        return {
            **by_mode[self.scorer.modes[0]],
            "untrained": record["untrained"][self.scorer.modes[0]],
            **self.scorer.details(),
            "params": self.method.used_parameters(),
            "total_params": self._size(),
            **self.method.extra_results(lambda task: list(batches(tasks[task].test, self.pixels))),
            **({"batchnorm": by_mode} if len(self.scorer.modes) > 1 else {}),
            "task_names": [task.name for task in tasks],
            "classes": self.scenario.classes,
            **{key: record[key] for key in ("epochs", "growth", "seconds")},
            "device": self.machine.device.type,
            "processes": self.machine.world,
        }

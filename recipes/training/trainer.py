"""The one trainer.

Each stage seeds its own randomness, so a resumed run repeats exactly what an unbroken one does.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from growkit.recipes.config.files import VERSION
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import DivergedError, RunError
from growkit.recipes.scenarios.pixels import Pixels
from growkit.recipes.scenarios.start import NOTE, Start
from growkit.recipes.scenarios.tasks import Scenario, Split
from growkit.recipes.training.configuration import methods
from growkit.recipes.training.epoch import batch_plan, only_new_entries, train_epoch
from growkit.recipes.training.evaluation import batches, sampled
from growkit.recipes.training.machine import Machine
from growkit.recipes.training.method import Batches, Method, Setup
from growkit.recipes.training.metrics import summarise
from growkit.recipes.training.networks import build_network, takes_channels_last
from growkit.recipes.training.optimizers import load_optimizer_state, make_optimizer, optimizer_state
from growkit.recipes.training.scores import Scorer
from growkit.recipes.training.stages import Stage, stages
from torch import nn

from growkit.api.freezing import new_entries
from growkit.apply.tensors import seeded
from growkit.errors import first_line
from growkit.sources.loading import load_into
from growkit.sources.saving import write_checkpoint
from growkit.sparse.storage import MALFORMED

# Told what the run is doing, and how many stages of how many are done.
Progress = Callable[[str, float, int], None]
_AUTO_BUDGET = 8


class Trainer:
    def __init__(
        self, config: Config, scenario: Scenario, machine: Machine, checkpoint: Path | None = None
    ) -> None:
        """Starts from `checkpoint` if that exists, and writes it after each epoch."""
        self.config, self.scenario, self.machine, self.checkpoint = config, scenario, machine, checkpoint
        images = scenario.tasks[0].source.train.images[:2]
        model = build_network(config, Pixels(config.pixels, scenario.start)(images), scenario)
        channels_last = config.channels_last and takes_channels_last(model, machine.device)
        self.pixels = Pixels(config.pixels, scenario.start, machine.device, channels_last)
        self.example, self.model = self.pixels(images), self._placed(model)
        self.budget = config.max_parameters or _AUTO_BUDGET * self._size()
        self.record: dict[str, Any] = {"position": 0, "seconds": 0.0, "epochs": [], "growth": []}
        self._data: tuple[int, Split] | None = None
        self._network: nn.Module | None = None
        if checkpoint is not None and checkpoint.exists():
            self._resume(checkpoint)
        else:
            self.method = self._make_method(resumes=False)
        self.stages = stages(config, len(scenario.tasks), self.method.epochs, self.method.grows_first)
        self.scorer = Scorer(self.method)

    def _placed(self, model: nn.Module) -> nn.Module:
        for tensor in (*model.parameters(), *model.buffers()):
            layout = self.pixels.layout if tensor.ndim == 4 else torch.contiguous_format
            # Always a copy: other strides, or a mapped file's alignment, would round otherwise.
            tensor.data = tensor.data.to(self.machine.device, memory_format=layout, copy=True)
        return model

    def _fresh_model(self) -> nn.Module:
        return self._placed(build_network(self.config, self.example.cpu(), self.scenario))

    def _make_method(self, resumes: bool) -> Method:
        config = self.config
        torch.manual_seed(config.seed)
        self.optimizer = make_optimizer(config, self.model)
        setup = Setup(
            config,
            self.scenario,
            self.model,
            self.optimizer,
            self.pixels,
            self.example,
            self._fresh_model,
            resumes,
        )
        return methods()[config.method](setup)

    def _resume(self, checkpoint: Path) -> None:
        extras, notes = load_into(self.model, checkpoint)
        if notes.get("run_version") not in range(1, VERSION + 1):
            raise RunError(
                f"{checkpoint} is not a run's checkpoint of version {VERSION} or less; upgrade growkit"
            )
        self._placed(self.model)
        self.method = self._make_method(resumes=True)
        try:
            self.method.load_state(extras, notes)
            load_optimizer_state(self.optimizer, self.model, extras, "optimizer")
            self.record = notes["record"]
        except MALFORMED as error:
            raise RunError(f"{checkpoint} is damaged ({first_line(error)})") from error

    def _save(self) -> None:
        if self.checkpoint is None or self.machine.rank:
            return
        extras, notes = self.method.state()
        following = self.stages[self.record["position"]]
        if following.epoch:
            extras |= optimizer_state(self.optimizer, self.model, "optimizer")
        write_checkpoint(
            self.model, self.checkpoint, extras, {**notes, "run_version": VERSION, "record": self.record}
        )

    def save_model(self, path: Path) -> None:
        """With its classes and its scaling of images, so that it is of use without the run's folder."""
        model = self.method.predictor()
        parts: Any = getattr(model, "checkpoint_parts", lambda: (model, {}, {}))
        network, extras, notes = parts()
        start = Start(classes=self.scenario.classes, preprocessing=self.pixels.preprocessing(self.example))
        write_checkpoint(network, path, extras, {**notes, NOTE: start.model_dump()})

    def run(self, progress: Progress = lambda *_: None) -> dict[str, Any]:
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

    def _training_data(self, task: int) -> Split:
        if self._data is None or self._data[0] != task:
            self._data = task, self.machine.place(self.method.training_data(task))
        return self._data[1]

    def _sample(self, task: int, count: int) -> Batches:
        return list(
            batches(sampled(self._training_data(task), count, self.method.needs_every_class), self.pixels)
        )

    def _probe(self, task: int) -> list[float]:
        return self.scorer.probe(task, len(self.record["accuracy"][self.scorer.modes[0]]))

    def _start(self, stage: Stage) -> None:
        self.record["untrained"] = self.scorer.rows(self.model)
        self.record["accuracy"] = {mode: [] for mode in self.scorer.modes}

    def _train(self, stage: Stage) -> None:
        is_warmup, data = stage.kind == "warm_up", self._training_data(stage.task)
        epochs = self.config.warmup_epochs if is_warmup else self.method.epochs
        steps, _ = batch_plan(len(data), self.config.batch_size, self.machine.world)
        if not stage.epoch:
            self.optimizer.state.clear()
        if self.config.head != "all":
            covered = self.scenario.tasks[0 if self.config.head == "seen" else stage.task : stage.task + 1]
            labels = [data.labels.cpu(), *(task.source.train.labels[task.train_rows] for task in covered)]
            self.method.classes = torch.cat(labels).unique().to(self.machine.device)
        self.method.begin_epoch(stage.task, None if is_warmup else stage.epoch, steps * epochs)
        self._network = self._network or self.machine.wrap(self.model)
        done = iter(range(1, steps + 1))
        is_gated = is_warmup and not self.method.warms_up_whole
        with ExitStack() as stack:
            gates = stack.enter_context(only_new_entries(self.model)) if is_gated else []
            loss = train_epoch(
                self.method,
                self._network,
                data,
                self.pixels,
                self.machine,
                (stage.task, stage.epoch, epochs),
                gates,
                lambda: self._report(next(done) / steps),
            )
        if not math.isfinite(loss) or not all(p.sum().isfinite() for p in self.model.parameters()):
            raise DivergedError(
                f"the loss became NaN or infinite in task {stage.task + 1}, epoch {stage.epoch + 1}; the "
                "last checkpoint is kept. Start a run with a lower lr or strength"
            )
        self.machine.share(self.model.buffers())
        self.machine.check_same(self.model.parameters())
        scores = self._probe(stage.task)
        entry = {"task": stage.task + 1, "warmup": is_warmup, "loss": loss, "accuracy": scores[-1]}
        self.record["epochs"].append(
            {**entry, "average": fmean(scores), "keep_ratio": self.method.keep_ratio()}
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
        self.method.grow_as_needed(self._sample(0, 32)[0][0], self.budget)
        self._placed(self.model)

    def _grow(self, stage: Stage) -> None:
        config, size = self.config, self._size()
        if config.growth == "auto" and not self.method.is_short():
            return
        before, example = fmean(self._probe(stage.task)), self._sample(stage.task, 32)[0][0]
        self.optimizer.state.clear()
        self._network = None
        if config.growth == "auto":
            reports = self.method.grow_as_needed(example, self.budget)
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
        """The last old and the last new weights of the first layer, as in the paper's Figure 6."""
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
            "config": self.config.stored(),
        }

"""The settings of every run. Flags, TOML keys and config.json all come from these and the methods' own."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

# growkit's own networks, with the width and the preset of each.
OWN_MODELS = {"mlp": {"width": 512, "preset": "dense"}, "resnet18": {"width": 64, "preset": "convolutional"}}
# These say where and under what name a run happens, and not what it computes.
INCIDENTAL = ("data_dir", "device", "name")
# The scenario of a run on the user's own datasets.
DATASETS = "datasets"


class Given(NamedTuple):
    """The user's objects. A run stores none of them, so they are given again to resume it."""

    # For each task, its training set and its test set.
    tasks: Sequence[tuple[Any, Any]] = ()
    collate: Callable[[Any], Any] | None = None
    model: Any = None
    is_trained: bool = True


def setting(default: Any, help: str, *, key: str | None = None, **about: Any) -> Any:
    """Declare a setting of runs, which becomes a flag and a TOML key.

    `key` is its name for users, if that differs. `about` may have a number's bounds, `low` (0) and `high`,
    and `missing`: the value of runs that were stored before the setting existed, if not the default.
    """
    if type(default) in (int, float) or "low" in about:
        about |= {"ge": about.pop("low", 0), "le": about.pop("high", 2**31)}
    extra = {"missing": about.pop("missing", default)} if default is not ... else None
    return Field(default, description=help, alias=key, json_schema_extra=extra, **about)


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")
    _given: Given = PrivateAttr(Given())

    scenario: str = setting(..., "The sequence of tasks.")
    method: str = setting("sparsegrow", "How to learn them.")
    model: str = setting("mlp", "mlp, resnet18, module:factory, or a file, folder, hub id or timm name.")
    architecture: str | None = setting(
        None, "For a --model that does not name its own: a name or module:factory."
    )
    preset: Literal["dense", "convolutional", "scratch", "pretrained"] = setting(
        "pretrained", "The defaults for a kind of network; all but the last train it from scratch."
    )
    width: int | None = setting(None, "Of the MLP (512) or of ResNet-18's first stage (64).", low=1)
    seed: int = setting(0, "For weights, permutations and the order of batches.")
    name: str | None = setting(None, "The run's label in reports.")

    data_dir: str | None = setting(None, "Where the data is. Without it, standard sets are downloaded.")
    tasks: int | None = setting(None, "How many tasks.", low=1, high=1000)
    groups: str | None = setting(None, "The classes of each task, by number or name: 0,1,2/2,3,4.")
    folders: str | None = setting(None, "The task folders or domains in order, with commas between.")
    classes: int = setting(10, "How many of DomainNet's classes.", low=2)
    image_size: int | None = setting(None, "Images are resized to a square of this side.", low=4, high=4096)
    pixels: Literal["signed", "mnist", "imagenet", "model"] = setting(
        "signed", "Scale to [-1, 1], as is usual for a set, or as the pretrained model states."
    )
    train_size: int | None = setting(None, "Use at most this many training images a task.", low=2)
    test_size: int | None = setting(None, "Use at most this many test images a task.", low=1)
    validation: bool = setting(
        False, "For tuning: score on a held-out tenth of the training set.", key="validate"
    )

    epochs: int = setting(1, "For each task.", low=1)
    batch_size: int = setting(64, "Over all processes together.", low=2)
    optimizer: Literal["sgd", "nesterov", "adam", "adamw"] = setting("sgd", "Starts afresh with each task.")
    lr: float = setting(0.01, "The learning rate.", low=1e-12)
    later_lr: float = setting(1.0, "The share of that rate from the second task on.", low=1e-6, high=1000)
    momentum: float = setting(0.9, "For sgd and nesterov.", high=0.9999)
    weight_decay: float = setting(0.0, "The optimizer's.")
    schedule: Literal["decay", "constant"] = setting("decay", "decay falls to 0 over a task's second half.")
    head: Literal["all", "seen", "own"] = setting("all", "The loss's classes: all, those seen, or a task's.")
    augment: Literal["none", "crop", "crop-flip"] = setting("none", "Random shifts, and mirroring too.")
    samples: int = setting(5000, "Images for the statistics that a method takes at a task's end.", low=1)

    growth: Literal["none", "widen", "lateral", "depth", "auto"] = setting("none", "How the model grows.")
    init: Literal["preserve", "random", "zero"] = setting(
        "preserve", "Of new weights; the paper's is random."
    )
    channels: int = setting(2, "To add to each hidden layer when widening.", low=1)
    grow_after: int | None = setting(None, "The task after which to grow (2).", low=1)
    warmup_epochs: int = setting(0, "On-data init: train the new part on the task that ends.")
    max_parameters: int | None = setting(None, "For auto growth (8 times the start).", low=1, high=2**62)

    batchnorm: Literal["eval", "batch"] = setting("eval", "Test with running statistics, or each batch's.")
    both_batchnorms: bool = setting(True, "Score in the other of those two ways too.")
    probe_size: int = setting(4000, "Test images for the scores within a task and around growth.", low=1)
    device: str = setting("auto", "auto, cpu, cuda, cuda:1 and so on.")
    bf16: bool = setting(False, "Train under bfloat16 autocast.")
    channels_last: bool = setting(False, "Use the channels-last memory format.")
    deterministic: bool = setting(False, "Use deterministic kernels only.")
    capture: bool = setting(False, "Replay the training step as a CUDA graph.")

    @property
    def given(self) -> Given:
        return self._given

    def with_given(self, given: Given) -> Self:
        copy = self.model_copy()
        copy._given = given  # noqa: SLF001
        return copy

    @property
    def is_pretrained(self) -> bool:
        return self.model not in OWN_MODELS

    def stored(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)

    def conflicts(self) -> dict[str, Any]:
        """Map the message of each conflict to whether these settings have it. Methods add their own."""
        growth, for_images = self.growth, ("data_dir", "groups", "folders", "image_size", "capture")
        unused = [key for key in for_images if getattr(self, key)] + ["augment"] * (self.augment != "none")
        return {
            f"a run on your own datasets takes no {', '.join(unused)}": self.scenario == DATASETS and unused,
            f"{growth} growth takes init preserve or random": growth in ("lateral", "depth")
            and self.init == "zero",
            "auto growth is exact; leave init at preserve": growth == "auto" and self.init != "preserve",
            "width is for mlp and resnet18; a pretrained model has its own": self.is_pretrained
            and self.width,
            "pixels model is for a pretrained model": self.pixels == "model" and not self.is_pretrained,
            "nesterov needs a momentum above zero": self.optimizer == "nesterov" and not self.momentum,
        }

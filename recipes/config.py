"""Every setting of a run, once: the flags, the TOML keys and the stored configuration all come from here."""

from dataclasses import dataclass, field
from typing import Any

SCENARIOS = (
    "permuted-mnist",
    "permuted-fashion-mnist",
    "class-mnist",
    "class-fashion-mnist",
    "class-cifar10",
    "freshstale",
    "domainnet",
    "folders",
)
METHODS = (
    "sgd",
    "ewc",
    "lwf",
    "pre-dfkd",
    "packnet",
    "adaptcl",
    "sparsegrow",
    "sparsegrow-routed",
    "sparsegrow-projected",
    "joint",
)
OWN_MODELS = ("mlp", "resnet18")
# These say where and under what name a run happens, and not what it computes.
INCIDENTAL = ("data_dir", "device", "name")


def setting(kind: type, default: Any, help: str, *choices: str, low: float = 0, high: float = 2**31) -> Any:
    return field(
        default=default, metadata={"kind": kind, "help": help, "choices": choices, "range": (low, high)}
    )


@dataclass(frozen=True)
class Config:
    """`settings.resolve` makes one, with the defaults of its scenario, method and model."""

    scenario: str = setting(str, None, "The sequence of tasks.", *SCENARIOS)
    method: str = setting(str, "sparsegrow", "How to learn them.", *METHODS)
    model: str = setting(str, "mlp", "mlp, resnet18, or a pretrained checkpoint: a file, folder or hub id.")
    width: int | None = setting(int, None, "Of the MLP (512) or of ResNet-18's first stage (64).", low=1)
    seed: int = setting(int, 0, "For weights, permutations and the order of batches.")
    name: str | None = setting(str, None, "The run's label in reports.")

    data_dir: str | None = setting(str, None, "Where the data is. Without it, standard sets are downloaded.")
    tasks: int | None = setting(int, None, "How many tasks.", low=1, high=1000)
    groups: str | None = setting(str, None, "The classes of each task, by number or name: 0,1,2/2,3,4.")
    folders: str | None = setting(str, None, "The task folders or domains in order, with commas between.")
    classes: int = setting(int, 10, "How many of DomainNet's classes.", low=2)
    image_size: int | None = setting(
        int, None, "Images are resized to a square of this side.", low=4, high=4096
    )
    pixels: str = setting(
        str, "signed", "Scale to [-1, 1], or as is usual for a set.", "signed", "mnist", "imagenet"
    )
    train_size: int | None = setting(int, None, "Use at most this many training images a task.", low=2)
    test_size: int | None = setting(int, None, "Use at most this many test images a task.", low=1)
    validate: bool = setting(bool, False, "For tuning: score on a tenth of the training set, held out.")

    epochs: int = setting(int, 1, "For each task.", low=1)
    batch_size: int = setting(int, 64, "Over all processes together.", low=2)
    optimizer: str = setting(str, "sgd", "Starts afresh with each task.", "sgd", "nesterov", "adam", "adamw")
    lr: float = setting(float, 0.01, "The learning rate.", low=1e-12)
    momentum: float = setting(float, 0.9, "For sgd and nesterov.", high=0.9999)
    weight_decay: float = setting(float, 0.0, "The optimizer's.")
    schedule: str = setting(
        str, "decay", "decay falls to zero over a task's second half.", "decay", "constant"
    )
    head: str = setting(
        str, "all", "The classes in the loss: all, those seen, or a task's own.", "all", "seen", "own"
    )

    alpha: float | None = setting(float, None, "Sparse methods: the weight of the threshold penalty.")
    density: float | None = setting(
        float, None, "Instead of alpha: the share a task keeps.", low=1e-6, high=1
    )
    reading: str = setting(str, "ramp", "Of the paper's thresholds.", "ramp", "learned")
    preserve: float = setting(float, 0.0, "Sparse methods: the share of pretrained weights to keep.", high=1)
    inherit: bool = setting(bool, False, "Routed: a task's network includes the earlier ones.")
    router_rank: int = setting(int, 24, "Routed: the directions stored for each class.")
    softness: float = setting(float, 1.0, "Projected: lower forgets less and learns slower.", low=1e-6)
    strength: float = setting(float, 1.0, "EWC, LwF and PRE-DFKD: the weight of the added loss.")
    samples: int = setting(int, 5000, "Images for a Fisher matrix, a subspace or the router.", low=1)
    generator_width: int = setting(int, 128, "PRE-DFKD: the generators' channels.", low=2)

    growth: str = setting(str, "none", "How the model grows.", "none", "widen", "lateral", "depth", "auto")
    init: str = setting(
        str, "preserve", "Of new weights; the paper's is random.", "preserve", "random", "zero"
    )
    channels: int = setting(int, 2, "To add to each hidden layer when widening.", low=1)
    grow_after: int | None = setting(int, None, "The task after which to grow (2).", low=1)
    warmup_epochs: int = setting(int, 0, "On-data init: train the new part on the task that ends.")
    max_parameters: int | None = setting(int, None, "For auto growth (8 times the start).", low=1, high=2**62)

    batchnorm: str = setting(str, "eval", "Test with running statistics, or each batch's.", "eval", "batch")
    device: str = setting(str, "auto", "auto, cpu, cuda, cuda:1 and so on.")
    bf16: bool = setting(bool, False, "Train under bfloat16 autocast.")
    channels_last: bool = setting(bool, False, "Use the channels-last memory format.")
    deterministic: bool = setting(bool, False, "Use deterministic kernels only.")
    capture: bool = setting(bool, False, "Replay the training step as a CUDA graph.")

    @property
    def is_pretrained(self) -> bool:
        return self.model not in OWN_MODELS

"""Learn the classes of an image folder two at a time, with a pretrained model of timm.

    python examples/continual_images.py FOLDER OUT

FOLDER has train/ and test/, each with a folder for each class.
"""

import sys

import timm
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from growkit import recipes

folder, out = sys.argv[1:]
model = timm.create_model("resnet18.a1_in1k", pretrained=True)
scaling = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
prepare = transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor(), scaling])
sets = [ImageFolder(f"{folder}/{part}", prepare) for part in ("train", "test")]
tasks = [
    [Subset(data, [row for row, label in enumerate(data.targets) if label // 2 == task]) for data in sets]
    for task in range((len(sets[0].classes) + 1) // 2)
]
sizes = {"train_size": 256, "test_size": 200, "probe_size": 100, "both_batchnorms": False}

for method in ("sparsegrow-routed", "joint"):
    result = recipes.run(tasks, f"{out}/{method}", model=model, method=method, resume=True, **sizes)
    print(f"{method}: {result['aac']:.3f}, or {result['task_incremental']['aac']:.3f} if the task is given")

import torch
import torch.nn.functional as F
from torch import nn

import growkit


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.block = nn.Sequential(
            nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 1)
        )
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = F.relu(self.stem(x))
        return self.head((x + self.block(x)).mean((2, 3)))


model, x = Net().eval(), torch.randn(8, 3, 32, 32)
print(growkit.analyze(model, x))

wide = growkit.expand(model, x, channels=8)
print(growkit.report(wide))
assert type(wide) is Net and wide.stem.out_channels == 24
torch.testing.assert_close(wide(x), model(x))

growkit.save(wide, "wide.safetensors")
again = growkit.load("wide.safetensors", model=Net())
torch.testing.assert_close(again(x), wide(x))

growkit.expand(model, x, ratio=1.5, multiple_of=8)  # half as wide again, in multiples of 8
growkit.expand(model, x, channels=8, only="block.0")  # just what this layer writes
growkit.expand(model, x, channels=8, skip="head")  # this layer keeps its shape
growkit.expand(model, x, outputs=5)  # five more classes; the first ten logits stay
growkit.expand(model, x, inputs=1)  # a fourth input channel, ignored until trained
growkit.expand(model, x, strategy="lateral")  # a twin beside each layer
growkit.expand(model, x, strategy="depth")  # a new layer after each

labels = torch.randint(10, (8,))
optimizer = torch.optim.AdamW(model.parameters())
F.cross_entropy(model(x), labels).backward()
optimizer.step()
average = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

growkit.expand(model, x, channels=8, optimizer=optimizer, inplace=True)
average = growkit.carry(model, average, fill="weights")
assert average["stem.weight"].shape == model.stem.weight.shape

wide = growkit.expand(model, x, channels=8, init="gradmax", batches=[(x, labels)])

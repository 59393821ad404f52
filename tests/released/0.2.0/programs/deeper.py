import torch
from torchvision.models import resnet18

import growkit

model, x = resnet18().eval(), torch.randn(2, 3, 64, 64)
deep = growkit.deepen(model, x, blocks=2)
torch.testing.assert_close(deep(x), model(x))

optimizer = torch.optim.AdamW(deep.parameters(), weight_decay=0.1)
growkit.freeze_old(deep, optimizer)
deep.train()(x).sum().backward()
optimizer.step()
assert torch.equal(deep.conv1.weight, model.conv1.weight)
assert growkit.new_entries(deep)["layer4.2.conv1.weight"].all()

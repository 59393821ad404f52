import torch
from torchvision.models import resnet18

import growkit

model, x = resnet18().eval(), torch.randn(2, 3, 224, 224)
wide = growkit.expand(model, x, channels=8)
torch.testing.assert_close(wide(x), model(x), atol=1e-4, rtol=0)
growkit.save(wide, "wide.safetensors")
wide = growkit.load("wide.safetensors")

import torch
from torch import nn

import growkit


class ScaledSine(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.frequency = nn.Parameter(torch.rand(width))

    def forward(self, x):
        return Sine.apply(x * self.frequency)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


@growkit.register_rule(Sine)
def sine(operation):
    operation.elementwise()


model = nn.Sequential(nn.Linear(4, 8), ScaledSine(8), nn.Linear(8, 2))
assert growkit.expand(model, torch.randn(16, 4), channels=2)[1].frequency.shape == (10,)

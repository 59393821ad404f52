import torch
from torch import nn

import growkit


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 6))
        self.decoder = nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Linear(20, 10))
        self.classifier = nn.Linear(6, 3)

    def forward(self, x, classify=False):
        code = self.encoder(x)
        return self.classifier(code) if classify else self.decoder(code)

    def decode(self, code):
        return self.decoder(code)


model, x, code = Autoencoder(), torch.randn(8, 10), torch.randn(2, 6)
paths = [growkit.Example(x), growkit.Example((x, True)), growkit.Example(code, method="decode")]
wide = growkit.expand(model, paths, channels=8)
torch.testing.assert_close(wide.decode(code), model.decode(code))

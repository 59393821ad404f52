"""A model remembers how it is called, and none of the data that it was called with."""

import pickle

import torch
from torch import nn

import growkit
from growkit.pipeline.examples import make_examples
from growkit.pipeline.history import history_of

FIELD = "scan"


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.heads = nn.ModuleDict({"age": nn.Linear(8, 1), "finding": nn.Linear(8, 3)})

    def forward(self, batch, head, scale=1.0, pooling="none", remark=""):
        features = self.body(batch[FIELD]).relu() * scale
        return self.heads[head](features.mean(0) if pooling == "mean" else features)


def test_texts_and_numbers_of_a_batch_are_gone_and_options_stay(tmp_path):
    batch = {
        FIELD: torch.randn(2, 4),
        "files": ["/home/secret/1.dcm", "/home/secret/2.dcm"],
        "ids": [987654321, 987654322],
        "by name": {"secret patient": {"weight": 76.54321}},
    }
    example = growkit.Example((batch, "finding"), {"scale": 2.5, "pooling": "mean", "remark": "a secret"})
    grown = growkit.expand(Reader(), [example], channels=2)
    growkit.save(grown, file := tmp_path / "model.safetensors")
    for stored in (file.read_bytes(), pickle.dumps(grown)):
        assert [word for word in (b"secret", b"98765432", b"76.54321") if word in stored] == []
    loaded = growkit.load(file, Reader())
    (again,) = make_examples(history_of(loaded).examples, loaded)
    assert (again.args[1], again.kwargs["scale"], again.kwargs["pooling"]) == ("finding", 2.5, "mean")
    assert again.call(loaded).shape == (3,)

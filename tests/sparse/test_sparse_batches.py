"""`end_task` on the batches that people train on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import growkit
from growkit.sparse.batches import read_batch

X, MASK, Y = torch.randn(4, 3), torch.ones(4, 3), torch.arange(4)
VARIANTS = {
    growkit.SparseGrow: {"density": 0.3, "ramp_steps": 10},
    growkit.RoutedSparseGrow: {"density": 0.3, "ramp_steps": 10},
    growkit.ProjectedSparseGrow: {},
}


@pytest.mark.parametrize(
    ("forward", "batch", "args", "keys", "has_classes"),
    [
        (lambda x: 0, X, 1, [], False),
        (lambda x: 0, [X, Y], 1, [], True),
        (lambda x: 0, (X, Y, Y + 1), 1, [], True),
        (lambda x: 0, (X, MASK), 1, [], False),
        (lambda x: 0, {"image": X, "label": Y, "path": ["a"] * 4}, 1, [], True),
        (lambda x, lengths: 0, (X, Y + 1, Y), 2, [], True),
        (lambda x, mask=None: 0, (X, MASK, Y), 2, [], True),
        (lambda x, mask=None: 0, ((X, MASK), Y), 2, [], True),
        (lambda x, mask=None: 0, ({"x": X, "mask": MASK}, Y), 0, ["x", "mask"], True),
        (lambda x, labels=None: 0, {"x": X, "labels": Y, "index": Y}, 0, ["x"], True),
        (lambda batch: 0, {"a": X, "b": MASK, "y": Y}, 1, [], True),
        (lambda images, targets=None: 0, ((X, X), ({"boxes": X}, {"boxes": X})), 1, [], False),
    ],
)
def test_a_batch_is_split_into_a_call_and_its_classes(forward, batch, args, keys, has_classes):
    inputs, classes = read_batch(batch, forward)
    assert (len(inputs.args), list(inputs.kwargs), inputs.call(forward)) == (args, keys, 0)
    assert classes.equal(Y) if has_classes else classes is None


def test_a_batch_with_two_readings_is_refused():
    with pytest.raises(growkit.GrowkitError, match="could both be its labels"):
        read_batch((X, Y + 1, Y), lambda x, lengths=None: 0)


class Reader(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(201, 16), nn.Linear(16, 32), nn.Linear(32, classes)
        self.norm = nn.BatchNorm1d(32)

    def forward(self, input_ids, attention_mask, labels=None):
        words = self.mix(self.words(input_ids)).relu() * attention_mask[..., None]
        return self.head(self.norm(words.sum(1) / attention_mask.sum(1, keepdim=True)))


class ReaderWithSoftmax(Reader):
    def forward(self, input_ids, attention_mask, labels=None):
        return super().forward(input_ids, attention_mask).log_softmax(1)


def sentences(classes, count=30):
    """Each class has its own 50 words, and each batch its own length."""
    batches = []
    for length in torch.randint(6, 14, (count,)).tolist():
        labels = torch.tensor(classes)[torch.randint(len(classes), (32,))]
        mask = (torch.arange(length) < torch.randint(4, length + 1, (32, 1))).long()
        ids = (torch.randint(1, 51, (32, length)) + 50 * labels[:, None]) * mask
        batches.append({"labels": labels, "attention_mask": mask, "input_ids": ids})
    return batches


def learning(kind, model, **options):
    torch.manual_seed(0)
    return kind(model, torch.optim.Adam(model.parameters(), 1e-2), **VARIANTS.get(kind, {}) | options)


def train(sparse, batches):
    for batch in batches:
        sparse.optimizer.zero_grad()
        F.cross_entropy(sparse.model.train()(**batch), batch["labels"]).backward()
        sparse.optimizer.step()
    return batches


def accuracy(model, batches):
    return torch.cat([model.eval()(**batch).argmax(1) == batch["labels"] for batch in batches]).float().mean()


@pytest.mark.parametrize("router", ["subspace", "networks"])
def test_a_routed_model_takes_padded_dicts_and_gains_classes(router, tmp_path):
    routed = learning(growkit.RoutedSparseGrow, Reader(2), router=router)
    routed.end_task(train(routed, first := sentences([0, 1])))
    example = {key: first[0][key] for key in ("input_ids", "attention_mask")}
    before = routed.export()(**example)
    routed.expand(example, outputs=2)
    assert routed.export()(**example).argmax(1).equal(before.argmax(1))
    routed.end_task(train(routed, sentences([2, 3])))
    growkit.save(routed.export(), tmp_path / "routed.safetensors")
    model = growkit.load(tmp_path / "routed.safetensors", Reader(2))
    assert accuracy(model, sentences([0, 1, 2, 3], 8)) > 0.9
    longer = [F.pad(tensor, (0, 9)) for tensor in example.values()]
    assert_close(model(*longer), model(**example))


def test_the_projected_head_is_solved_from_dicts_and_through_a_softmax():
    projected = learning(growkit.ProjectedSparseGrow, ReaderWithSoftmax(), softness=0.01)
    for classes in ([0, 1], [2, 3]):
        projected.end_task(train(projected, batches := sentences(classes)))
    assert projected.projectors["head.weight"].sums["has_new_classes"]
    with pytest.raises(growkit.GrowkitError, match="need class numbers too"):
        projected.end_task([{key: batch[key] for key in batch if key != "labels"} for batch in batches])


@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize("fault", ["a word that does not exist", "no batch"])
def test_a_failed_end_task_changes_nothing(kind, fault):
    states = []
    for fails in (True, False):
        torch.manual_seed(0)
        sparse = learning(kind, Reader())
        batches = train(sparse, sentences([0, 1], 12))
        if fails:
            bad = [*batches, batches[0] | {"input_ids": batches[0]["input_ids"] + 999}]
            with pytest.raises(growkit.GrowkitError):
                sparse.end_task(iter(()) if fault == "no batch" else bad)
        sparse.end_task(train(sparse, batches))
        states.append(sparse.state()[0] | sparse.model.state_dict())
    assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [growkit.SparseGrow, growkit.ProjectedSparseGrow])
def test_words_that_no_task_has_used_stay_free(kind, tmp_path):
    sparse = learning(kind, Reader())
    batches = train(sparse, sentences([0, 1]))
    sparse.save(tmp_path / "mid-task.safetensors")
    (sparse := learning(kind, Reader())).load(tmp_path / "mid-task.safetensors")
    sparse.end_task(batches)
    assert sparse.preserved["words.weight"].all(1).nonzero().flatten().tolist() == list(range(1, 101))


def test_a_task_that_ends_before_its_ramp_keeps_what_it_has_learned():
    sparse = learning(growkit.SparseGrow, Reader(), density=0.01, ramp_steps=500, literal=True)
    before = accuracy(sparse.model, batches := train(sparse, sentences([0, 1, 2, 3], 60)))
    with pytest.warns(UserWarning, match="keeps more than its density"):
        sparse.end_task(batches)
    assert accuracy(sparse.model, batches) > before - 0.02 > 0.9

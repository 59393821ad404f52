"""`export`: a classifier for use only, as ONNX or as a smaller file of growkit's."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from growkit.recipes.errors import naming_lack_of_memory
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.scorer import Scorer, open_scorer
from growkit.recipes.learning.storage import copy_of
from growkit.recipes.opening import Architecture
from growkit.recipes.outputs import as_private_as_model, check_output
from torch import nn

from growkit.errors import CheckpointError, RequestError, VerificationError, refusing
from growkit.progress import announce
from growkit.sources.saving import write
from growkit.store.files import PathLike, atomic

# For the logarithms of the scores, relative to their range: most scores are too small to differ as they are.
_TOLERANCE = 2e-3
_MAX_BYTES = 2**31 - 2**24


@naming_lack_of_memory()
def export(
    model: PathLike | nn.Module,
    out: PathLike,
    *,
    unknown: float | None = None,
    architecture: Architecture = None,
    force: bool = False,
) -> float:
    """Write a classifier as ONNX: float32 N×3×S×S RGB values in [0, 1] to N×classes scores.

    The file is kept only if ONNX Runtime agrees with the model. Returns the largest difference of a score.

    Args:
        model: A file that `learn` wrote, or what `growkit.load` makes of one, which then moves to the CPU.
        out: An .onnx file, or a .safetensors file for `predict`, without what only further lessons need.
        unknown: Add the ONNX output `known`: false for strange images and for about this share of known ones.
        architecture: For a file of your own class: an instance at its original size, or `module:factory`.
        force: Replace `out` if it exists.
    """
    if Path(out).suffix == ".safetensors":
        return _export_for_use(model, Path(out), unknown, architecture, force)
    check_output(Path(out), ".onnx", model, force)
    if missing := [name for name in ("onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise RequestError(
            f"export needs {' and '.join(missing)}; install growkit with its extra: growkit[onnx]"
        )
    scorer = open_scorer(model, architecture, unknown).cpu()
    if sum(tensor.nbytes for tensor in scorer.state_dict().values()) > _MAX_BYTES:
        raise CheckpointError(
            "the model is larger than the 2 GB that one ONNX file can hold; start from a smaller model"
        )
    with refusing(CheckpointError, "torch can't export this model to ONNX"), _quietly():
        graph = _converted(scorer)
    with as_private_as_model(model), atomic(out, overwrite=force) as file:
        file.write_bytes(graph.SerializeToString())
        return _checked(scorer, file)


def _export_for_use(
    model: PathLike | nn.Module, out: Path, unknown: float | None, architecture: Architecture, force: bool
) -> float:
    check_output(out, ".safetensors", model, force)
    if unknown is not None:
        raise RequestError("a .safetensors file serves any rate; give unknown to predict")
    classifier = open_scorer(model, architecture).model
    if not isinstance(classifier, Classifier):
        raise RequestError(
            "this model holds nothing that only lessons need; use it as it is, or export to .onnx"
        )
    classifier = copy_of(classifier) if classifier is model else classifier
    classifier.fitted_familiarity()
    classifier.description.final = True
    with as_private_as_model(model):
        write(classifier, out, overwrite=force)
    return 0.0


class _Judge(nn.Module):
    """A scorer with its second output."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        self.eval()

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.scorer.judge(images)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's warnings of its own internals. What matters is checked afterwards."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _probes(count: int, side: int) -> torch.Tensor:
    """Make test images of blurred noise, which is nearer to a photo than white noise is."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return F.interpolate(coarse, side, mode="bilinear")


def _converted(scorer: Scorer) -> Any:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    announce("Converting to ONNX")
    with torch.no_grad():
        program = torch.onnx.export(
            scorer if scorer.threshold is None else _Judge(scorer),
            (_probes(2, scorer.preprocessing.size),),
            input_names=["images"],
            output_names=["scores"] if scorer.threshold is None else ["scores", "known"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The metadata has stack traces, with the paths of the machine that exported.
    ClearMetadataAndDocStringPass()(program.model)
    graph = program.model_proto
    preprocessing = scorer.preprocessing.model_dump(
        include={"size", "interpolation", "crop", "squeeze", "levels"}
    )
    for key, value in {"classes": scorer.classes, "resize": preprocessing}.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return graph


@torch.no_grad()
def _checked(scorer: Scorer, file: Path) -> float:
    import onnxruntime

    announce("Checking it in ONNX Runtime")
    largest = 0.0
    batches = [_probes(count, scorer.preprocessing.size) for count in (1, 5)]
    with refusing(VerificationError, "ONNX Runtime can't run the exported model, so it is not written"):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        results = [
            list(map(torch.from_numpy, session.run(None, {"images": images.numpy()}))) for images in batches
        ]
    for images, (theirs, *their_known) in zip(batches, results, strict=True):
        ours, known = scorer.judge(images)
        expected, found = (scores.clamp(min=1e-20).log() for scores in (ours, theirs))
        limit = _TOLERANCE * max(-expected.min().item(), 1)
        if (
            ours.shape != theirs.shape
            or not all(map(known.equal, their_known))
            or not (expected - found).abs().max() <= limit
        ):
            raise VerificationError(
                "ONNX Runtime gives other scores than the model, so the file is not written"
            )
        largest = max(largest, (ours - theirs).abs().max().item())
    return largest

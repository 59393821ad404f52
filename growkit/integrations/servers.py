"""The sizes that the fast paths of llama.cpp, vLLM and GPUs need."""

from collections.abc import Iterator, Mapping
from typing import Any

MULTIPLES = {
    8: "tensor cores need",
    32: "llama.cpp's quantisations need",
    64: "fast attention and matrix kernels like",
    128: "vLLM's kernels for GPTQ and AWQ need",
    256: "llama.cpp's K-quantisations need",
}
_GPUS = (2, 4, 8)


def lost_splits(edits: Mapping[str, tuple[Any, Any]]) -> Iterator[str]:
    """Say if the heads in a config no longer divide among as many GPUs as they did."""
    for path, (old, new) in edits.items():
        name = path.rpartition("config.")[2]
        if name in ("num_attention_heads", "num_key_value_heads") and "config." in path:
            # Key heads may also be fewer than the GPUs, and are then repeated.
            fits = [
                [
                    not heads % gpus or (name == "num_key_value_heads" and not gpus % heads)
                    for heads in (old, new)
                ]
                for gpus in _GPUS
            ]
            if lost := [gpus for gpus, (did, does) in zip(_GPUS, fits, strict=True) if did and not does]:
                yield f"{name} is now {new}, which vLLM can't split over {lost[0]} GPUs"
                return

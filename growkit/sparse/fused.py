"""The passes of a sparse step, each fused into one loop of C, for float32 on a Linux CPU.

The step is bound by memory, and torch's operations go over each weight a dozen times. The C takes under a
second to compile, where torch.compile takes tens. Without a compiler the callers use torch's operations.
"""

import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

_SOURCE = """
#include <stdint.h>
typedef union { float value; int32_t bits; } Entry;
#define SIZES int64_t units, int64_t fan_in, int64_t threads
#define PARALLEL parallel for num_threads(threads) if(units * fan_in > 32768)

void gate(SIZES, int32_t *restrict gradient, const uint8_t *preserved) {
    #pragma omp PARALLEL
    for (int64_t i = 0; i < units * fan_in; i++) gradient[i] &= preserved[i] - 1;
}

void mask(SIZES, int32_t *restrict weight, int32_t *restrict shadow, const int32_t *frozen,
          const uint8_t *preserved, const int32_t *threshold, int32_t *restrict kept_counts) {
    #pragma omp PARALLEL
    for (int64_t unit = 0; unit < units; unit++) {
        int32_t count = 0;
        for (int64_t i = unit * fan_in; i < (unit + 1) * fan_in; i++) {
            Entry latent = {.bits = weight[i]};
            if (shadow) latent.value += (Entry){.bits = shadow[i]}.value;
            int32_t free_bits = latent.bits & (preserved[i] - 1);
            int32_t kept = -((free_bits & INT32_MAX) > threshold[unit]);
            weight[i] = frozen[i] | (free_bits & kept);
            if (shadow) shadow[i] = free_bits & ~kept;
            count -= kept;
        }
        kept_counts[unit] = count;
    }
}

void threshold_gradient(SIZES, const float *weight, const float *shadow, const float *gradient,
                        const float *threshold, float *restrict sums) {
    #pragma omp PARALLEL
    for (int64_t unit = 0; unit < units; unit++) {
        float sum = 0;
        #pragma omp simd reduction(+:sum)
        for (int64_t i = unit * fan_in; i < (unit + 1) * fan_in; i++) {
            float latent = weight[i] + shadow[i];
            float x = __builtin_fabsf(__builtin_fabsf(latent) - threshold[unit]);
            sum += (x > 1 ? 0 : x > 0.4f ? 0.4f : 2 - 4 * x) * latent * gradient[i];
        }
        sums[unit] = sum;
    }
}
"""
_FLAGS = ("-O3", "-march=native", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC", "-x", "c", "-")


@cache
def library() -> ctypes.CDLL | None:
    """Compiled once a process by $CC or cc, in a folder of its own; None if that fails in any way."""
    if sys.platform != "linux":
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            target = str(Path(folder, "fused.so"))
            command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, "-o", target]
            subprocess.run(command, input=_SOURCE.encode(), capture_output=True, check=True, timeout=60)
            return ctypes.CDLL(target)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and not tensor.is_sparse


def run(kernel: str, entries: list[torch.Tensor | None], by_unit: list[torch.Tensor]) -> bool:
    """Run a kernel if it can take these tensors, and say whether it did.

    `entries` must lie in memory alike, with the units along their first axis.
    """
    first = entries[0]
    assert first is not None
    if torch.compiler.is_compiling() or first.dtype != torch.float32 or first.ndim < 2 or not first.numel():
        return False
    if not (first.is_contiguous() or first.is_contiguous(memory_format=torch.channels_last)):
        return False
    shape, strides = first.shape, first.stride()
    for tensor in entries:
        if tensor is not None and not (
            _is_plain(tensor)
            and (tensor.shape, tensor.stride()) == (shape, strides)
            and (tensor.itemsize == 4 or tensor.dtype == torch.bool)
        ):
            return False
    for tensor in by_unit:
        if not (_is_plain(tensor) and tensor.itemsize == 4 and tensor.numel() == len(tensor) == shape[0]):
            return False
    if (compiled := library()) is None:
        return False
    sizes = (shape[0], first.numel() // shape[0], torch.get_num_threads())
    pointers = (None if tensor is None else tensor.data_ptr() for tensor in (*entries, *by_unit))
    getattr(compiled, kernel)(*map(ctypes.c_int64, sizes), *map(ctypes.c_void_p, pointers))
    return True

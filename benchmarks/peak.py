"""The most float32 arithmetic that this machine's cores can do, and the fastest that they can read its memory.

python -m benchmarks.peak
"""

import ctypes
import os
import pathlib
import shlex
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from concurrent import futures

import numpy as np

#: Independent multiply-adds on the widest registers, with nothing to load or store.
_SOURCE = """
#ifdef __AVX512F__
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
// Enough to hide each one's latency, and few enough to stay in registers.
#if defined(__x86_64__) && !defined(__AVX512F__)
#define SUMS 12
#else
#define SUMS 24
#endif
typedef float Vector __attribute__((vector_size(BYTES)));
volatile float one = 1, kept;
extern "C" long spin(long turns) {
  Vector sums[SUMS], factor = Vector{} + one, term = Vector{} + (one - 1);
  for (int i = 0; i < SUMS; i++) sums[i] = Vector{} + one * i;
  for (long turn = 0; turn < turns; turn++) {
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + term;
  }
  for (int i = 0; i < SUMS; i++) for (int lane = 0; lane < BYTES / 4; lane++) kept = sums[i][lane];
  return 2 * turns * SUMS * (BYTES / 4);
}
"""
_TURNS = 20_000_000


def _seconds(work: Callable[[int], object], cores: int) -> float:
    """The best of several tries, with each core given its number."""
    with futures.ThreadPoolExecutor(cores) as pool:
        return min(timeit.repeat(lambda: list(pool.map(work, range(cores))), number=1, repeat=20))


def flops_per_second() -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-x", "c++", "-"
        built = pathlib.Path(folder, "spin.so")
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        subprocess.run([*compiler, *flags, "-o", built], input=_SOURCE, text=True, check=True)
        spin = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long)(("spin", ctypes.CDLL(str(built))))
    cores = len(os.sched_getaffinity(0))
    return cores * spin(_TURNS) / _seconds(lambda _: spin(_TURNS), cores)


def bytes_per_second() -> float:
    cores = len(os.sched_getaffinity(0))
    memory = np.ones((cores, 2**28 // cores), np.int32)
    return memory.nbytes / _seconds(lambda core: memory[core].max(), cores)


if __name__ == "__main__":
    print(f"{flops_per_second() / 1e9:.1f} GFLOP/s, {bytes_per_second() / 1e9:.1f} GB/s")

"""The most float32 arithmetic that this machine's cores can do. No product of matrices reaches it.

python -m benchmarks.peak
"""

import ctypes
import os
import pathlib
import shlex
import subprocess
import tempfile
import timeit
from concurrent import futures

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


def flops_per_second() -> float:
    """The best of several tries, on all the cores that this process may use."""
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-x", "c++", "-"
        built = pathlib.Path(folder, "spin.so")
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        subprocess.run([*compiler, *flags, "-o", built], input=_SOURCE, text=True, check=True)
        spin = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long)(("spin", ctypes.CDLL(str(built))))
    with futures.ThreadPoolExecutor(cores := len(os.sched_getaffinity(0))) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(spin, [_TURNS] * cores)), number=1, repeat=20))
    return cores * spin(_TURNS) / seconds


if __name__ == "__main__":
    print(f"{flops_per_second() / 1e9:.1f} GFLOP/s")

"""Compiles the kernels for this processor when they are first wanted, and calls them."""

import ctypes
import functools
import hashlib
import os
import pathlib
import shlex
import subprocess
import tempfile
from typing import Any

import jax
import jaxlib.version

from comap_jax import compilation

_SOURCES = pathlib.Path(__file__).parent
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fPIC", "-w")


def call(name: str, results: Any, *arrays: Any, aliases: dict[int, int] | None = None, **attributes: Any) -> Any:
    """`results` are shapes, and `aliases` say which of the arrays is which result's memory."""
    function = jax.ffi.ffi_call(_registered(name), results, vmap_method="sequential", input_output_aliases=aliases)
    return function(*arrays, **attributes)


@functools.cache
def fault() -> str:
    """Why the kernels cannot be had here, if they cannot."""
    try:
        _library()
    except subprocess.CalledProcessError as error:
        return next((line for line in error.stderr.splitlines() if "error" in line), str(error))
    except OSError as error:
        return str(error)
    return ""


@functools.cache
def _registered(name: str) -> str:
    jax.ffi.register_ffi_target(target := f"comap_{name}", jax.ffi.pycapsule(getattr(_library(), target)))
    return target


@functools.cache
def _library() -> ctypes.CDLL:
    # The compiler's macros name its version and this processor's instructions.
    recipe = [_compile("-dM", "-E", "-x", "c++", os.devnull), *_FLAGS, jaxlib.version.__version__]
    recipe += (path.read_text() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".h", ".cc"))
    return ctypes.CDLL(str(_built(f"kernels-{_digest(repr(recipe).encode())}")))


def _built(name: str) -> pathlib.Path:
    """A file's name ends in the digest of its contents, since loading a damaged one would kill the process."""
    cache = compilation.cache_folder()
    for path in cache.glob(f"{name}-*.so"):
        if path.stat().st_uid == os.geteuid() and path.stem == f"{name}-{_digest(path.read_bytes())}":
            return path
    with tempfile.TemporaryDirectory(dir=cache) as folder:  # Another process may be at it too.
        built = pathlib.Path(folder, "kernels.so")
        _compile("-shared", "-I", jax.ffi.include_dir(), _SOURCES / "library.cc", "-o", built)
        return built.replace(cache / f"{name}-{_digest(built.read_bytes())}.so")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _compile(*arguments: str | pathlib.Path) -> str:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout

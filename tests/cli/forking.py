"""Runs a script in a process that has the heavy imports behind it. They take a fresh interpreter several seconds."""

import atexit
import multiprocessing
import os
import pathlib
import subprocess
import sys
import tempfile

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "comap_jax.cli.commands",
        "tensorflow_datasets.public_api",
        "transformers.models.auto.tokenization_auto",
        "transformers.tokenization_utils_tokenizers",
    ]
)
#: JAX read these when it was imported.
_OPTIONS = {"JAX_NUM_CPU_DEVICES": int, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": float}


def _run(script, arguments, variables, outputs):
    import jax

    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    for name, kind in _OPTIONS.items():
        jax.config.update(name.lower(), kind(variables[name]))
    sys.path.insert(0, "")  # As `python -c` does.
    sys.argv, sys.modules["__main__"] = ["-c", *arguments], type(sys)("__main__")
    try:
        exec(script, vars(sys.modules["__main__"]))
    finally:
        atexit._run_exitfuncs()


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, script, arguments, variables):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [pathlib.Path(self._folder.name, name) for name in ("out", "err")]
        for path in self._outputs:
            path.touch()
        self._process = _CONTEXT.Process(target=_run, args=(script, arguments, variables, self._outputs))
        self._process.start()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("comap", timeout)
        return tuple(path.read_text() for path in self._outputs)

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

import os
import pathlib

import pytest

from comap_jax import compilation
from comap_jax.models.kernels.cpu import library
from tests.cli.running import comap

COMPILE = """
import os, jax
from comap_jax.api import runtime

for index, (platform, hosts) in enumerate([("tpu", 1), ("gpu", 4), ("tpu", 4)]):
    jax.default_backend, jax.process_count = lambda: platform, lambda: hosts
    runtime.start()
    jax.jit(lambda x: x + index)(1.0)
    print(len(os.listdir(os.environ["JAX_COMPILATION_CACHE_DIR"])))
"""


@pytest.mark.slow
def test_the_hosts_of_a_tpu_pod_leave_the_persistent_cache_alone(tmp_path):
    entries = comap(script=COMPILE, environment={"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}, fresh=True)
    assert entries.split() == ["1", "2", "2"]


@pytest.mark.parametrize("given", ["", "relative"])
def test_the_cache_is_private_and_never_in_the_working_folder(given, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", given)
    (folder := tmp_path / ".cache/comap_jax").mkdir(parents=True)
    folder.chmod(0o777)
    assert compilation.cache_folder() == folder and folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="another user's"):
        compilation.cache_folder()


@pytest.mark.parametrize("damaged", [b"", b"ker", b"kernal"])
def test_a_damaged_kernel_is_built_again_and_a_sound_one_is_not(damaged, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds = []
    monkeypatch.setattr(library, "_compile", lambda *it: builds.append(pathlib.Path(it[-1]).write_bytes(b"kernel")))
    library._built("it").write_bytes(damaged)
    assert [library._built("it").read_bytes() for _ in range(2)] == [b"kernel"] * 2 and len(builds) == 2

"""Checksums of a local folder's files. A bucket checks its own."""

import json
import pathlib

import google_crc32c
from etils import epath

from comap_jax.files import write_atomically

_CHECKSUMS = "checksums.json"


def seal(folder: epath.Path) -> None:
    """Records the checksums of a local folder's files. A bucket checks its own."""
    if "://" not in str(folder):
        files = sorted(path for path in pathlib.Path(folder).rglob("*") if path.is_file())
        write_atomically(folder / _CHECKSUMS, json.dumps({str(it.relative_to(folder)): _checksum(it) for it in files}))


def damaged(folder: epath.Path) -> str:
    """The first file that is not as it was sealed, if there is one. A folder that was never sealed passes."""
    if "://" in str(folder) or not (folder / _CHECKSUMS).exists():
        return ""
    try:
        sealed = json.loads((folder / _CHECKSUMS).read_bytes())
    except ValueError:
        return _CHECKSUMS
    return next((name for name, value in sealed.items() if _checksum(pathlib.Path(folder, name)) != value), "")


def _checksum(path: pathlib.Path) -> int | None:
    if not path.is_file():
        return None
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            value = google_crc32c.extend(value, block)
    return value

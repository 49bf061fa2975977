"""Writes that a reader sees whole or not at all, on a local disk or in a bucket."""

import os
import pathlib
import uuid

from etils import epath


def write_atomically(path: epath.Path, content: bytes | str) -> None:
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    if "://" in str(path):  # An object appears in a bucket only once its upload is complete.
        path.write_bytes(data)
        return
    # The name is unlike the final one, so that no pattern for finished files matches it.
    unfinished = pathlib.Path(path.parent, f".unfinished-{uuid.uuid4().hex}")
    with unfinished.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)

"""TFRecord framing: each record is its length, a checksum of that, its bytes, and a checksum of those."""

import struct
from collections.abc import Iterable, Iterator

import google_crc32c

from comap_jax.errors import UserError


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(records: Iterable[bytes]) -> bytes:
    parts = []
    for record in records:
        length = struct.pack("<Q", len(record))
        parts += [length, _checksum(length), record, _checksum(record)]
    return b"".join(parts)


def unframe(data: bytes, source: str) -> Iterator[bytes]:
    """The records in `data`, checked. `source` names the file in errors."""
    offset = 0
    while offset < len(data):
        start, length = offset + 12, data[offset : offset + 8]
        stop = start + int.from_bytes(length, "little")
        record = data[start:stop] if data[offset + 8 : start] == _checksum(length) else None
        if record is None or data[stop : stop + 4] != _checksum(record):
            raise UserError(f"{source} is truncated or corrupt at byte {offset}. Restore it from a copy.")
        yield record
        offset = stop + 4

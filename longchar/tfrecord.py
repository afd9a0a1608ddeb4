"""TensorFlow's framing of records, which TFDS and TensorBoard use, without TensorFlow."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c


def framed(record: bytes) -> bytes:
    size = struct.pack("<Q", len(record))
    return size + _checksum(size) + record + _checksum(record)


def read_framed(file: BinaryIO) -> Iterator[bytes]:
    while header := file.read(12):
        size = _checked(header)
        yield _checked(file.read(struct.unpack("<Q", size)[0] + 4))


def _checked(raw: bytes) -> bytes:
    if len(raw) < 4 or raw[-4:] != _checksum(raw[:-4]):
        raise ValueError("it is cut short, or fails its checksum")
    return raw[:-4]


def _checksum(raw: bytes) -> bytes:
    crc = google_crc32c.value(raw)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

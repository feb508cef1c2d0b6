"""The bytes of a saved file: a preamble, a JSON header, float64 arrays and a checksum."""

import hashlib
import json
import math
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

VERSION = 3  # Each version only adds entries to the header of the one before.
MAX_BYTES = 256 * 2**20
MAX_HEADER_BYTES = 16 * 2**20

_MAGIC = b"\x89IPIJAX\n"
_PREAMBLE = struct.Struct("<8sIQQ")  # Magic, version, bytes of header, bytes of arrays.
_CHECKSUM_BYTES = 32
_LIMITS = f"the limit of {MAX_BYTES >> 20} MiB, with {MAX_HEADER_BYTES >> 20} MiB for the header"


def pack(header: dict[str, Any], arrays: Sequence[np.ndarray]) -> bytes:
    """The content of a file that holds a header and arrays."""
    header = header | {"arrays": [array.shape for array in arrays]}
    text = json.dumps(header, separators=(",", ":")).encode()
    size = sum(8 * array.size for array in arrays)
    if _too_large(len(text), size):
        raise ValueError(f"The solution is larger than {_LIMITS}. Use a smaller basis.")
    numbers = (array.astype("<f8").tobytes() for array in arrays)
    content = b"".join([_PREAMBLE.pack(_MAGIC, VERSION, len(text), size), text, *numbers])
    return content + hashlib.sha256(content).digest()


def read(path: str | os.PathLike[str]) -> tuple[bytes, bytes]:
    """The header's and the arrays' bytes, once the file is known to be ours and whole."""
    with open(os.fspath(path), "rb") as file:
        preamble = file.read(_PREAMBLE.size)
        if not _MAGIC.startswith(preamble[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a file written by `ipijax.save`.")
        truncated = ValueError(f"{path} is truncated. Copy or save it again.")
        if len(preamble) < _PREAMBLE.size:
            raise truncated
        _, version, header_size, data_size = _PREAMBLE.unpack(preamble)
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, which is newer than version {VERSION} "
                "that this ipijax reads. Upgrade ipijax."
            )
        if _too_large(header_size, data_size):
            raise ValueError(f"{path} is corrupt or larger than {_LIMITS}.")
        header, data = file.read(header_size), file.read(data_size)
        checksum = file.read(_CHECKSUM_BYTES + 1)
    if len(checksum) < _CHECKSUM_BYTES:
        raise truncated
    if version < 1 or checksum != hashlib.sha256(preamble + header + data).digest():
        raise ValueError(f"{path} is corrupt: its checksum is wrong. Copy or save it again.")
    return header, data


def unpack(text: bytes, data: bytes) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The header and the arrays from what `read` returns."""
    header, numbers = json.loads(text), np.frombuffer(data, "<f8")
    arrays, start = [], 0
    for shape in map(integers, header["arrays"]):
        stop = start + math.prod(shape)
        if min(shape, default=1) < 1 or stop > numbers.size:
            raise ValueError("an array does not fit the data")
        arrays.append(numbers[start:stop].reshape(shape).astype(np.float64))
        start = stop
    return header, arrays


def integers(values: Any) -> tuple[int, ...]:
    """A JSON list of integers as a tuple. Anything else is an error."""
    if not isinstance(values, list) or any(type(value) is not int for value in values):
        raise ValueError("expected a list of integers")
    return tuple(values)


def _too_large(header_size: int, data_size: int) -> bool:
    total = _PREAMBLE.size + header_size + data_size + _CHECKSUM_BYTES
    return header_size > MAX_HEADER_BYTES or total > MAX_BYTES

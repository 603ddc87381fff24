"""Extend a CRC-32 by a block of nodata in constant time."""

import zlib
from functools import lru_cache

from gmb.classes import NO_DATA


def extend_with_nodata(checksum: int, pixel_count: int) -> int:
    """Return `zlib.crc32(bytes([NO_DATA]) * pixel_count, checksum)`."""
    result, columns = _compute_affine_map(pixel_count)
    for bit, column in enumerate(columns):
        if checksum >> bit & 1:
            result ^= column
    return result


@lru_cache(maxsize=8)
def _compute_affine_map(pixel_count: int) -> tuple[int, list[int]]:
    """Return the offset and the columns of the CRC of nodata, as an affine function over GF(2) of its start value."""
    data = bytes([NO_DATA]) * pixel_count
    offset = zlib.crc32(data, 0)
    return offset, [zlib.crc32(data, 1 << bit) ^ offset for bit in range(32)]

"""Read the parts of a TIFF's directories that rasterio does not expose, or exposes only one element per call."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

ORIENTATION_TAG = 274
STRIP_BYTE_COUNTS_TAG = 279
TILE_BYTE_COUNTS_TAG = 325

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_INTEGER_TYPES = {3: "u2", 4: "u4", 16: "u8"}
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 7: 1, 11: 4, 12: 8, 16: 8}


class _DirectoryReader:
    """Raises EOFError where the file ends too early."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.file_size = file.seek(0, 2)
        signature = self.read_array(0, "u1", 4).tobytes()
        self.byte_order = "<" if signature.startswith(b"II") else ">"
        is_bigtiff = b"+" in signature
        self.offset_dtype = np.dtype(self.byte_order + ("u8" if is_bigtiff else "u4"))
        self._count_type = self.offset_dtype if is_bigtiff else np.dtype(f"{self.byte_order}u2")
        self.first_offset = int(self.read_array(self.offset_dtype.itemsize, self.offset_dtype, 1)[0])

    def read_array(self, offset: int, dtype: np.dtype | str, count: int) -> NDArray:
        length = count * np.dtype(dtype).itemsize
        if offset + length > self.file_size:
            raise EOFError
        self._file.seek(offset)
        return np.frombuffer(self._file.read(length), dtype)

    def read_directory(self, offset: int) -> tuple[dict[int, tuple[int, int, int]], int]:
        """Return the type, count and data offset of each tag, and the offset of the next directory."""
        entry_count = int(self.read_array(offset, self._count_type, 1)[0])
        offset += self._count_type.itemsize
        entry_type = np.dtype(
            [
                ("", f"{self.byte_order}u2"),
                ("", f"{self.byte_order}u2"),
                ("", self.offset_dtype),
                ("", self.offset_dtype),
            ]
        )
        entries = {}
        for tag, type_code, count, data_offset in self.read_array(offset, entry_type, entry_count).tolist():
            offset += entry_type.itemsize
            is_inline = count * _TYPE_SIZES.get(type_code, 0) <= self.offset_dtype.itemsize
            entries[tag] = (type_code, count, offset - self.offset_dtype.itemsize if is_inline else data_offset)
        return entries, int(self.read_array(offset, self.offset_dtype, 1)[0])


def read_integer_tag(path: Path, tag: int) -> NDArray | None:
    """Return the values of `tag` in the first directory of a TIFF, or None if it is absent or truncated."""
    with path.open("rb") as file:
        try:
            reader = _DirectoryReader(file)
            type_code, count, offset = reader.read_directory(reader.first_offset)[0][tag]
            return reader.read_array(offset, reader.byte_order + _INTEGER_TYPES[type_code], count)
        except EOFError, KeyError:
            return None


def has_truncated_directory(path: Path) -> bool:
    """Return whether `path` is a TIFF with a directory or a tag's data past its end."""
    with path.open("rb") as file:
        if file.read(4) not in SIGNATURES:
            return False
        try:
            reader = _DirectoryReader(file)
            offset = reader.first_offset
            visited = {0}
            while offset not in visited:
                visited.add(offset)
                entries, offset = reader.read_directory(offset)
                ends = (start + count * _TYPE_SIZES.get(code, 0) for code, count, start in entries.values())
                if max(ends, default=0) > reader.file_size:
                    return True
        except EOFError:
            return True
    return False

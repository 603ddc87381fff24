"""Convert stored label values to class indices, for datasets and for the class rasters that `gmb area` measures."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gmb.classes import NO_DATA
from gmb.datasets.label_reader import NODATA_CODE, LabelReader, MaskValue, count_codes
from gmb.datasets.label_schema import LabelSchema, LabelValue
from gmb.datasets.label_spec import has_explicit_classes
from gmb.datasets.schema_inference import (
    assign_polygon_defaults,
    is_known_palette,
    resolve_label_schema,
    validate_label_schema,
)
from gmb.geo.grid import PixelBounds


@dataclass(frozen=True)
class LabelDecoder:
    """Maps a `LabelReader`'s values to class indices. Nodata, as the reader's policy defines it, is `NO_DATA`."""

    schema: LabelSchema
    use_text: bool
    """Whether a value with both a number and a color is looked up by its color."""

    @classmethod
    def from_readers(
        cls,
        readers: Sequence[LabelReader],
        mask_values: Collection[MaskValue],
        label_spec: str | None,
        expected_classes: Sequence[str] | None = None,
        *,
        reject_ambiguous: bool = True,
    ) -> Self:
        """Resolve the decoder that all of `readers` use.

        Args:
            readers: Readers whose values have been counted.
            mask_values: The values that `LabelReader.count_values` returned.
            label_spec: The value of `--labels`, without `field=`.
            expected_classes: A model's class names.
            reject_ambiguous: Whether to validate the schema against the nodata values and the polygons' background.
        """
        use_text = _should_use_text(set(mask_values), label_spec)
        value_paths: dict[LabelValue, Path] = {}
        for value in mask_values:
            path = next(reader.path for reader in readers if value in reader.observed_values)
            value_paths.setdefault(value.to_label_value(use_text=use_text), path)
        schema = resolve_label_schema(value_paths, label_spec, expected_classes)
        if not reject_ambiguous:
            return cls(schema, use_text)
        nodata_paths: dict[LabelValue, Path] = {}
        for reader in readers:
            if nodata := reader.get_nodata_value():
                nodata_paths.setdefault(nodata.to_label_value(use_text=use_text), reader.path)
        validate_label_schema(schema, value_paths, nodata_paths, is_explicit=has_explicit_classes(label_spec))
        return cls(assign_polygon_defaults(schema, value_paths), use_text)

    def get_label_value(self, value: MaskValue) -> LabelValue:
        """Return the key of `value` in the schema."""
        return value.to_label_value(use_text=self.use_text)

    def get_class_index(self, value: MaskValue) -> int:
        """Return the class index of `value`, or `NO_DATA` if it is ignored."""
        return self.schema.value_to_class[self.get_label_value(value)]

    def read_classes(self, reader: LabelReader, bounds: PixelBounds) -> NDArray[np.uint8]:
        """Return the class indices inside `bounds`."""
        codes = reader.read_codes(bounds)
        unique_codes = count_codes(codes)[0]
        is_data = unique_codes != NODATA_CODE
        class_indices = np.full(len(unique_codes), NO_DATA, np.uint8)
        class_indices[is_data] = list(map(self.get_class_index, reader.get_values(unique_codes[is_data].tolist())))
        if codes.dtype != np.uint8:
            return class_indices[np.searchsorted(unique_codes, codes)]
        lookup_table = np.zeros(256, np.uint8)
        lookup_table[unique_codes] = class_indices
        return lookup_table.take(codes)


def _should_use_text(mask_values: set[MaskValue], label_spec: str | None) -> bool:
    """Read palettes by index, unless their colors form a known schema or their indices differ between files."""
    if not all(value.text for value in mask_values):
        return False
    numbers = [value.number for value in mask_values]
    if None in numbers or len(set(numbers)) < len(numbers):
        return True
    are_known_colors = is_known_palette((str(value.text) for value in mask_values), label_spec)
    if has_explicit_classes(label_spec):
        return are_known_colors
    is_grayscale = all(value.text == "#" + f"{value.number:02x}" * 3 for value in mask_values)
    return not is_grayscale and (are_known_colors or not set(numbers) <= {0, 1, 2, NO_DATA})

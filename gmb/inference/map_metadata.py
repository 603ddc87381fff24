"""The metadata that a map stores in its `GMB_MAKING` tag."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from gmb.geo.grid import PixelBounds


class _TagModel(BaseModel):
    """A JSON object whose keys are the field aliases. Keys added by a later version are preserved."""

    model_config = ConfigDict(frozen=True, extra="allow", populate_by_name=True, defer_build=True)


class EarlierMapMetadata(_TagModel):
    """The origin of the earlier map of a change map. A field is None if another tool wrote that map."""

    scene_names: tuple[str, ...] | None = Field(default=None, alias="scene")
    model_name: str | None = Field(default=None, alias="model")


class MapMetadata(_TagModel):
    """How a map was produced. It contains file names but no directories, because maps are shared with others.

    Every field is optional, because a map that is derived from another tool's raster has only some of them.
    """

    gmb_version: str | None = Field(default=None, alias="gmbformer")
    scene_names: tuple[str, ...] | None = Field(default=None, alias="scene")
    area: PixelBounds | None = None
    """The bounds of the map in the scene's pixels."""
    is_full_extent: bool = Field(default=False, alias="whole")
    model_name: str | None = Field(default=None, alias="model")
    model_digest: str | None = Field(default=None, alias="model digest")
    backend_description: str | None = Field(default=None, alias="engine")
    settings: dict[str, JsonValue] = {}
    """The fields of `ReaderConfig` and `WindowConfig` that differ from their defaults."""
    window_shape: tuple[int, int] | None = Field(default=None, alias="window")
    input_description: dict[str, str] = Field(default={}, alias="decisions")
    """How the scene was read and resampled, by topic."""
    class_pixel_counts: tuple[int, ...] | None = Field(default=None, alias="pixels per class")
    ood_pixel_count: int | None = Field(default=None, alias="unfamiliar pixels")
    """None if the model has no out-of-distribution detector."""
    value_description: str | None = Field(default=None, alias="values")
    """The class of each pixel value of the source raster, if a label schema decoded it."""
    earlier: EarlierMapMetadata | None = None

    @property
    def pixel_size(self) -> float | None:
        """The pixel size in meters that the user gave for a scene without georeferencing."""
        size = self.settings.get("pixel_size")
        return size if isinstance(size, int | float) else None

    def to_tag_values(self) -> dict[str, Any]:
        """Return the fields that were set, under their stored keys."""
        return self.model_dump(by_alias=True, exclude_unset=True)

    def to_digest_key(self) -> object:
        """Return a value with a fixed `repr`, which identifies the saved blocks of an interrupted prediction."""
        return self.to_tag_values() | {
            "scene": list(self.scene_names or ()),
            "area": self.area.to_digest_key() if self.area else None,
        }

"""Settings for area measurement, shared by `gmb area` and the Areas page."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gmb.config import BaseConfig
from gmb.errors import Parameter
from gmb.storage.paths import parse_path

MAX_POINTS = 100_000


def _wrap_single_value(value: object) -> object:
    if value is None:
        return ()
    return (value,) if isinstance(value, str | PathLike) else value


UserPath = Annotated[Path, AfterValidator(parse_path)]
_REPEATABLE = BeforeValidator(_wrap_single_value)


class ClassificationConfig(BaseConfig):
    """Settings that determine the class of each pixel."""

    labels: str | None = Field(None, description="what the values mean in a map that gmb did not make, such as flair")
    pixel_size: float | None = Field(None, gt=0, description="ground metres per pixel, where the map lacks them")
    vegetation: str | None = Field(None, description="the classes that count as vegetation, such as lawn,tree, or none")
    least_patch: float = Field(0, ge=0, description="square metres below which a patch of vegetation is background")
    earlier: UserPath | None = Field(None, description="a map of an earlier date, to measure gain and loss since then")


class ZoneConfig(BaseConfig):
    """Settings that define the zones and the exclusions."""

    zones: UserPath | None = Field(None, description="a GeoPackage, GeoJSON, KML or zipped Shapefile of polygons")
    layer: str | None = Field(None, description="the layer that holds the zones, where the file has several")
    name_field: str | None = Field(None, description="the zones' names (default: a field called name)")
    population_field: str | None = Field(
        None, description="the zones' population, or none (default: a field called population)"
    )
    grid: float | None = Field(None, gt=0, description="the cell size in metres of a square grid, instead of zones")
    shape: str | None = Field(None, description="one polygon, as WKT in the map's coordinates, instead of zones")
    exclude: Annotated[tuple[UserPath, ...], _REPEATABLE] = Field(
        (), description="polygons to exclude, such as farmland; may be repeated"
    )
    exclude_layer: Annotated[tuple[str, ...], _REPEATABLE] = Field(
        (), description="the layer to exclude, if a file has several: one for each file, or several of one file"
    )

    @property
    def exclusion_sources(self) -> list[tuple[Path, str | None]]:
        """The path and the layer of each exclusion."""
        layers = self.exclude_layer or ("",) * len(self.exclude)
        paths = self.exclude * len(layers) if len(self.exclude) == 1 else self.exclude
        return [(path, layer or None) for path, layer in zip(paths, layers, strict=True)]

    def to_cli_args(self) -> list[str]:
        """Convert to command-line arguments. A list repeats its option."""
        return [
            f"{Parameter(name).to_cli_option()}={item}"
            for name, value in self.get_overrides().items()
            for item in (value if isinstance(value, list) else [value])
        ]

    @model_validator(mode="after")
    def _validate_zone_source(self) -> Self:
        if sum(source is not None for source in (self.zones, self.grid, self.shape)) > 1:
            raise ValueError("give only one of zones, grid and shape")
        if not self.zones and (self.layer or self.name_field or self.population_field):
            raise ValueError("a layer or a field needs a file of zones")
        if self.exclude_layer and len(self.exclude) not in (1, len(self.exclude_layer)):
            raise ValueError("give --exclude-layer once for each --exclude, as '' for a file that has one layer")
        return self


class AreaConfig(ZoneConfig, ClassificationConfig):
    """All settings that affect the zonal statistics."""


class AssessmentConfig(BaseConfig):
    """Settings for the accuracy assessment."""

    check: UserPath | None = Field(None, description="points that were labelled on the Areas page")
    reference: UserPath | None = Field(None, description="a raster of true classes, which labels the points")
    earlier_reference: UserPath | None = Field(None, description="the reference raster for the earlier date")
    reference_labels: str | None = Field(None, description="what the reference's values mean, such as flair")
    points: int = Field(300, ge=1, le=MAX_POINTS, description="the sample size for a reference (default: 300)")
    seed: int = Field(0, ge=0, description="the random seed of the sample")
    margin: float = Field(
        2.0, ge=0.01, le=50, description="the target margin of error, in percentage points (default: 2)"
    )

    @model_validator(mode="after")
    def _validate_label_source(self) -> Self:
        if self.check and self.reference:
            raise ValueError("give only one of check and reference")
        reference_fields = {"earlier_reference", "reference_labels", "points", "seed"}
        if not self.reference and reference_fields & set(self.get_overrides()):
            raise ValueError("points are drawn and labelled only for a reference")
        return self

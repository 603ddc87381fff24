"""Settings for reading and predicting a scene. Command-line options, forms and jobs derive from these models."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from gmb.errors import ConfigError, Parameter, format_validation_error

MAX_OVERLAPPING_WINDOWS = 32


class BaseConfig(BaseModel):
    """An immutable model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def validate_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, and raise `ConfigError` if any is invalid."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(f"Invalid setting. {format_validation_error(error)}.") from error

    @classmethod
    def from_matching_fields(cls, values: Mapping[str, Any]) -> Self:
        """Validate the `values` whose keys are fields of this class, and ignore the others."""
        return cls.validate_values({key: value for key, value in values.items() if key in cls.model_fields})

    def get_overrides(self) -> dict[str, JsonValue]:
        """Return the fields that differ from their defaults."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def to_cli_args(self) -> list[str]:
        """Return the overrides as command-line options."""
        return [
            Parameter(name, value).to_cli_option() if value is False else f"{Parameter(name).to_cli_option()}={value}"
            for name, value in self.get_overrides().items()
        ]


class ReaderConfig(BaseConfig):
    """Overrides of the properties that the raster reader detects."""

    bands: str | None = Field(None, description="the bands in the file's order, such as blue,green,red,nir")
    white: float | None = Field(None, gt=0, description="the stored value of white")
    gamma: float | None = Field(None, ge=0.1, le=10, description="1 scales linearly; 2.2 brightens raw radiance")
    nodata: float | None = Field(None, description="the stored value that marks nodata")
    collar: bool = Field(default=True, description="treat an untagged black or white border as nodata")
    crs: str | None = Field(None, description="the coordinate system, such as EPSG:2154, where the file lacks it")
    pixel_size: float | None = Field(
        None, gt=0, description="metres per pixel, for resampling; also for areas if the file has no CRS"
    )


class WindowConfig(BaseConfig):
    """How a scene is resampled and divided into windows."""

    resample: bool = Field(default=True, description="resample to a pixel size that the model was trained on")
    window: int | None = Field(
        None, ge=32, le=2048, multiple_of=4, description="the window size in pixels (default: 384 to 640, to fit)"
    )
    stride: int | None = Field(
        None,
        ge=4,
        le=2048,
        multiple_of=4,
        description="the offset between windows in pixels (default: window size minus 32)",
    )

    @model_validator(mode="after")
    def _validate_stride(self) -> Self:
        if self.stride and self.stride > (self.window or 512):
            raise ValueError(f"a stride of {self.stride} leaves gaps between windows of {self.window or 512}")
        if self.stride and self.stride * MAX_OVERLAPPING_WINDOWS < (self.window or 512):
            raise ValueError(f"the stride must be at least 1/{MAX_OVERLAPPING_WINDOWS} of the window")
        return self


class DeviceConfig(BaseConfig):
    """The device and numeric precision of inference."""

    precision: Literal["auto", "float32"] = Field(
        "auto", description="float32, or auto for 16 bits where they are faster"
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="cpu, cuda, or auto for a GPU if there is one")


class PredictionConfig(DeviceConfig, WindowConfig, ReaderConfig):
    """Every setting of a prediction."""

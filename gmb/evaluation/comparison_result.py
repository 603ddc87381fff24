"""The result of comparing two models, as `gmb compare --json` prints it and the workspace stores it."""

from typing import Annotated

from pydantic import Field

from gmb.evaluation.metrics import ClassMetrics, ResultModel, SegmentationMetrics
from gmb.geo.grid import PixelBounds


class PatchWin(ResultModel):
    """A patch in which a model is more accurate than the other."""

    sample_index: Annotated[int, Field(alias="image")]
    bounds: Annotated[PixelBounds, Field(alias="box")]
    accuracy_difference: Annotated[float, Field(alias="lead")]
    """In percentage points."""


class ComparedClassMetrics(ClassMetrics):
    """One class's metrics, with its boundary IoU."""

    boundary_iou: Annotated[float | None, Field(alias="BoundaryIoU")]


class ComparedModel(SegmentationMetrics):
    """One model's metrics on the pixels that both models predict."""

    miou: Annotated[float, Field(alias="mIoU")]
    classes: dict[str, ComparedClassMetrics]  # type: ignore[assignment]
    name: str
    """The name that the user chose."""
    model_name: Annotated[str, Field(alias="model")]
    """The display name in the model's card."""
    mean_boundary_iou: Annotated[float | None, Field(alias="mBoundaryIoU")]
    confusion_matrix: Annotated[list[list[int]], Field(alias="confusion")]
    wins: list[PatchWin]


class BootstrapUnits(ResultModel):
    """The units that the bootstrap resamples."""

    unit: str
    count: int


class ComparedImage(ResultModel):
    """An image, and the file names of both models' predictions in the maps directory."""

    name: str
    map_filenames: Annotated[list[str], Field(alias="maps")]


class ComparisonResult(ResultModel):
    """Two models' metrics on one split. Differences are the first model's value minus the second's."""

    split: str
    classes: tuple[str, ...]
    models: tuple[ComparedModel, ComparedModel]
    miou_difference: Annotated[float, Field(alias="difference")]
    interval: tuple[float, float] | None
    """The 95% confidence interval of `miou_difference`, or None if there are too few bootstrap units."""
    bootstrap_units: Annotated[BootstrapUnits, Field(alias="resampled")]
    summary: Annotated[str, Field(alias="verdict")]
    disagreement_percent: Annotated[float, Field(alias="disagreement")]
    caveats: list[str]
    images: list[ComparedImage]

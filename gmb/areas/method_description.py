"""Describe the inputs and the method of an `AreaReport`, for display and export."""

from gmb import __version__
from gmb.areas.estimators import MAX_UNDETERMINED_FRACTION, MIN_POINTS
from gmb.areas.results import AreaReport
from gmb.areas.zonal_statistics import NET_CHANGE, VEGETATION_COVER, ZonalStatistics
from gmb.areas.zone_result import MIN_MAPPED_FRACTION
from gmb.errors import format_list


def describe_method(area_report: AreaReport) -> dict[str, str]:
    """Return the Method section's texts by heading. They have file names but no paths, as reports are distributed."""
    statistics = area_report.zonal_statistics
    return {
        **_describe_inputs(statistics),
        **_describe_indicators(statistics),
        **_describe_zones(statistics),
        "Check": _describe_assessment(area_report),
        "Made with": f"gmbformer {__version__}",
    }


def _describe_inputs(statistics: ZonalStatistics) -> dict[str, str]:
    metadata = statistics.raster_info.metadata
    sections = {"Imagery": format_list(metadata.scene_names or [statistics.source_path.name])}
    if metadata.model_name is not None:
        sections["Model"] = f"{metadata.model_name}, digest {metadata.model_digest}"
    if statistics.config.earlier and metadata.earlier:
        scene_names = format_list(metadata.earlier.scene_names or [statistics.config.earlier.name])
        sections["Earlier date"] = f"{scene_names}, mapped by {metadata.earlier.model_name or 'another tool'}"
    if metadata.value_description:
        sections["Values"] = metadata.value_description
    pixel_size = statistics.raster_info.pixel_size
    sections["Pixel size"] = f"{max(pixel_size):.3g} m" if pixel_size else "Unknown, so only percentages are reported."
    return sections


def _describe_indicators(statistics: ZonalStatistics) -> dict[str, str]:
    config = statistics.config
    sections = {}
    if VEGETATION_COVER in statistics.indicators:
        weights = zip(statistics.raster_info.classes, statistics.indicators[VEGETATION_COVER], strict=True)
        class_names = ", ".join(name for name, weight in weights if weight)
        sections["Vegetation cover"] = (
            f"The sum of: {class_names}. Imagery cannot tell a park from a field or a private garden."
        )
    elif NET_CHANGE not in statistics.indicators and config.vegetation is None:
        sections["No vegetation total"] = (
            "No class has a known vegetation name. Name those that are vegetation with --vegetation."
        )
    if config.earlier:
        sections["Change"] = (
            f"Of {config.vegetation or 'all vegetation'}, in the area that both dates cover. A shift of up to two "
            "pixels of the coarser map is treated as misregistration, not as change. A model's errors alone can "
            "change the class of 10 to 15% of pixels, so an uncorrected pixel count is no evidence of change."
        )
    return sections


def _describe_zones(statistics: ZonalStatistics) -> dict[str, str]:
    config = statistics.config
    sections = {}
    if config.zones:
        sections["Zones"] = config.zones.name
    elif config.grid:
        sections["Zones"] = f"Squares of {config.grid:g} m"
    ellipsoid_note = "On the WGS 84 ellipsoid. " if statistics.raster_info.grid.is_georeferenced else ""
    sections["Areas"] = (
        f"{ellipsoid_note}A pixel on a zone's border is weighted by the fraction of it inside the zone. "
        "Percentages are relative to the mapped area of a zone."
    )
    if statistics.zones.populations is not None:
        sections["Per resident"] = f"Only where at least {MIN_MAPPED_FRACTION:.0%} of a zone is mapped."
    if config.exclude:
        file_names = format_list(path.name for path in config.exclude)
        sections["Excluded"] = f"The polygons of {file_names} are excluded from all areas and percentages."
    if config.least_patch:
        sections["Least patch"] = f"Vegetation patches under {config.least_patch:g} m² count as background."
    return sections


def _describe_assessment(area_report: AreaReport) -> str:
    sample = area_report.reference_sample
    labeled_count = area_report.map_error_matrix.point_counts.sum()
    if not labeled_count:
        return "None. All values are raw counts of the map's pixels, and include the model's errors."
    description = (
        f"{labeled_count:,} random points, stratified by the map's classes and labelled by {sample.labelled_by}; "
        f"{len(sample.labels) - labeled_count} more could not be labelled (undetermined)."
    )
    if not area_report.is_corrected:
        zone_point_count = area_report.total_result.error_matrix.point_counts.sum()
        return (
            f"{description} All values are raw counts: a correction needs {MIN_POINTS} points inside the zones, "
            f"with two in each class and at most {MAX_UNDETERMINED_FRACTION:.0%} undetermined, "
            f"and the zones contain {zone_point_count:,}."
        )
    description += " Corrected areas and 95% intervals are by the estimators of Olofsson et al. (2014)."
    if len(area_report.zone_results) > 1:
        description += (
            " Each zone is corrected by its own points, shrunk towards the total's error rates where it has few, "
            "and scaled so that zones that do not overlap add up to the total."
        )
    return description

"""The accuracy assessment view: the user labels one point at a time, without seeing the prediction."""

import streamlit as st

from dashboard.components.messages import display_errors, display_progress, escape_markdown, show_user_error
from dashboard.components.tables import show_table, show_table_downloads
from dashboard.server.routes import create_download_url
from gmb.areas.accuracy_assessment import SamplePoint, read_point_crop
from gmb.areas.config import MAX_POINTS, AssessmentConfig
from gmb.areas.estimators import MAX_UNDETERMINED_FRACTION, MIN_POINTS
from gmb.areas.results import AreaReport
from gmb.areas.zone_result import ZoneResult
from gmb.errors import GmbError
from gmb.geo.scene import Scene
from gmb.rendering.encoding import to_image_tag
from gmb.workspace.area_service import AreaService
from gmb.workspace.catalog import parse_user_path

_CLOSE_CROP_METERS = 24
_WIDE_CROP_METERS = 96
_CHANGE_CROP_METERS = 48


def load_area_report(service: AreaService) -> AreaReport:
    """Load the report. If the stored sample is unreadable, offer to archive it and stop the page."""
    try:
        return service.load_report()
    except GmbError as error:
        show_user_error(error)
        st.button("Set these points aside, and start a new check", on_click=service.archive_corrupt_sample)
        st.stop()


def show_accuracy_assessment(
    service: AreaService, area_report: AreaReport, zone: ZoneResult, scene: Scene, earlier_scene: Scene | None
) -> None:
    """Show the next point to label, or else the map's accuracy and the sample size that `zone` needs."""
    sample = area_report.reference_sample
    if point := sample.next_point:
        _show_labeling_form(service, area_report, point, scene, earlier_scene)
        return
    if accuracy_table := area_report.build_accuracy_table():
        st.markdown(f"**Accuracy of the whole map, in per cent**, as labelled by {escape_markdown(sample.labelled_by)}")
        show_table(accuracy_table)
        st.caption(
            "User's accuracy is how much of what the map calls a class is that class. "
            "Producer's accuracy is how much of the class the map has found."
        )
        with st.container(horizontal=True, gap="xsmall"):
            show_table_downloads(accuracy_table, "accuracy")
            st.link_button(
                "Points", create_download_url(service.reference_sample_path, "check.json"), icon=":material/download:"
            )
    else:
        matrix = area_report.map_error_matrix
        st.markdown(
            "A raw count includes all the model's errors. Label some random points with their true class, and the "
            f"areas are corrected and get 95% intervals. That takes {MIN_POINTS} points in all zones together. "
            f"At most {MAX_UNDETERMINED_FRACTION:.0%} of them may be undetermined. "
            f"So far {matrix.point_counts.sum()} are labelled, and {matrix.undetermined_count} are undetermined."
        )
    with st.container(horizontal=True, vertical_alignment="bottom", gap="small"):
        additional_count = (
            _estimate_additional_points(area_report, zone) if accuracy_table else AssessmentConfig().points
        )
        point_count = st.number_input(
            "Points to draw", 1, MAX_POINTS, min(MAX_POINTS, additional_count or 100), 50, width=150
        )
        if service.has_reference_raster:
            st.button("Drop the reference", on_click=service.delete_reference_labels)
        elif st.button("Draw them, and label them by hand", type="primary"):
            with display_progress() as progress:
                service.sample_points(point_count, progress)
            st.rerun()
        existing_count = len(sample.labels) if service.has_reference_raster else 0
        _show_reference_form(service, existing_count + point_count)
        if sample.labels and not service.has_reference_raster:
            _show_undo_button(service, area_report)
    if accuracy_table:
        requirement = (
            f"about {additional_count:,} more points on the whole map" if additional_count else "no more points"
        )
        st.caption(
            f"For that margin, {escape_markdown(zone.name)} needs {requirement}."
            if zone.mapped_area
            else "That zone is not mapped."
        )


def _estimate_additional_points(area_report: AreaReport, zone: ZoneResult) -> int:
    margin = st.number_input("Wanted margin (± %)", 0.1, 50.0, AssessmentConfig().margin, 0.5, format="%g", width=170)
    return area_report.estimate_additional_points(zone, margin / 100)


def _show_labeling_form(
    service: AreaService, area_report: AreaReport, point: SamplePoint, scene: Scene, earlier_scene: Scene | None
) -> None:
    sample = area_report.reference_sample
    statistics = area_report.zonal_statistics
    point_index = len(sample.labels)
    st.progress(
        point_index / len(sample.points),
        f"Point {point_index + 1} of {len(sample.points)}. What is in the ring's middle?",
    )
    if earlier_scene:
        crops = [("Earlier", earlier_scene, _CHANGE_CROP_METERS), ("Later", scene, _CHANGE_CROP_METERS)]
    else:
        crops = [("Close", scene, _CLOSE_CROP_METERS), ("Around it", scene, _WIDE_CROP_METERS)]
    html_elements = []
    for caption, crop_scene, size_meters in crops:
        image_tag = to_image_tag(read_point_crop(point, statistics.raster_info.grid, crop_scene, size_meters))
        html_elements.append(f"<figure><div>{image_tag}</div>{caption}</figure>")
    st.html(f"<div class='gmb-chips'>{''.join(html_elements)}</div>")
    with st.container(horizontal=True, gap="xsmall", key="answers"):
        for label, name in enumerate(sample.classes):
            shortcut = str(label + 1) if label < 9 else None
            st.button(
                escape_markdown(name),
                f"{point_index} {label}",
                on_click=service.label_point,
                args=(point_index, label),
                shortcut=shortcut,
            )
        st.button(
            "Cannot tell", f"{point_index} none", on_click=service.label_point, args=(point_index, None), shortcut="0"
        )
        _show_undo_button(service, area_report)
        _show_reference_form(service, len(sample.points))
    config = statistics.config
    if config.earlier and config.vegetation:
        st.caption(f"Only {escape_markdown(config.vegetation)} counts as vegetation.")
    if config.least_patch:
        st.caption(f"A patch of vegetation under {config.least_patch:g} m² counts as background.")


def _show_undo_button(service: AreaService, area_report: AreaReport) -> None:
    st.button(
        "Undo",
        icon=":material/undo:",
        disabled=not area_report.reference_sample.labels,
        on_click=service.undo_last_label,
        shortcut="U",
    )


def _show_reference_form(service: AreaService, point_count: int) -> None:
    with st.popover("Use a reference raster"), st.form("reference", border=False):
        later = st.text_input("Path of a raster of true classes")
        earlier = st.text_input("The same for the earlier date") if service.zonal_statistics.config.earlier else None
        labels = st.text_input("Its labels, if it does not say", placeholder="flair, or background=0,tree=6+7")
        if st.form_submit_button("Label the points from it"):
            with display_errors(), display_progress() as progress:
                reference_paths = parse_user_path(later), None if earlier is None else parse_user_path(earlier)
                service.label_from_reference(reference_paths, labels or None, point_count, progress)
                st.rerun()

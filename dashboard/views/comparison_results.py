"""Results on the Compare page: disagreement, jobs, summary, patch gallery, metrics and profiling."""

from collections.abc import Iterable, Sequence

import streamlit as st

from dashboard.components.charts import show_figure
from dashboard.components.job_status import show_command, show_job_status
from dashboard.components.legends import show_class_legend
from dashboard.components.messages import escape_markdown
from dashboard.components.scene_settings import show_disable_resampling_button
from dashboard.components.tables import show_table, show_table_downloads
from dashboard.session import FocusedPatch, get_session_state, get_workspace
from gmb.datasets.samples import Sample
from gmb.errors import PixelSizeError
from gmb.evaluation.comparison_result import ComparisonResult, PatchWin
from gmb.evaluation.tables import build_confusion_table, build_metrics_table
from gmb.geo.grid import PixelBounds
from gmb.inference.prediction_raster import PredictionRaster
from gmb.rendering.figures import build_confusion_figure
from gmb.tables import Table
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.comparison_service import ComparisonRegion, get_patch_thumbnail
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.result_cache import CachedResult, get_cached_profile


def show_caveats(caveats: Iterable[str]) -> None:
    """Show each caveat as a warning."""
    for caveat in caveats:
        st.warning(escape_markdown(caveat))


def show_disagreement(region: ComparisonRegion, stores: Sequence[PredictionStore]) -> None:
    """Show the models' disagreement in `region`, and each model's class fractions there."""
    extent = "scene" if region.bounds == stores[0].scene_bounds else "latest patch"
    st.metric(f"Disagreement in the {extent}", f"{region.compute_disagreement():.1%}")
    for letter, store in zip("AB", stores, strict=True):
        st.markdown(f"**{letter}**")
        show_class_legend(PredictionRaster.from_file(store.get_prediction(region.bounds).path).shares())


def show_scene_jobs(stores: Sequence[PredictionStore], predicted_bounds: Sequence[PixelBounds]) -> None:
    """Show both models' prediction jobs, and a button that predicts the entire scene."""
    for job in {job.directory: job for store in stores for job in store.list_jobs()}.values():
        show_job_status(job)
    if stores[0].scene_bounds not in predicted_bounds and st.button("Map the whole scene with both", width="stretch"):
        for store in stores:
            store.predict_region(store.scene_bounds, in_background=True)
        st.rerun()


def show_comparison_job(cached_comparison: CachedResult[ComparisonResult], dataset_entry: CatalogEntry) -> None:
    """Show the job that computes the comparison, or the button that submits it."""
    job = cached_comparison.find_job()
    if job is None:
        st.button("Map and score with both", type="primary", width="stretch", on_click=cached_comparison.submit_job)
        return
    show_job_status(job)
    if job.get_status().error_code == PixelSizeError.__name__:
        show_disable_resampling_button(dataset_entry)


def show_comparison_summary(comparison: ComparisonResult) -> None:
    """Show both mIoU values, the significance of their difference, and the disagreement."""
    for column, letter, model in zip(st.columns(2), "AB", comparison.models, strict=True):
        column.metric(f"mIoU of {letter}", f"{model.miou:.2f}")
    st.markdown(escape_markdown(comparison.summary))
    st.caption(f"They disagree on {comparison.disagreement_percent:.1f}% of the labelled pixels.")


def show_patch_gallery(comparison: ComparisonResult, samples: Sequence[Sample], image_key: str) -> None:
    """Show the patches where each model leads most. Their buttons set the image selector with the key `image_key`."""

    def focus_patch(patch: PatchWin) -> None:
        st.session_state[image_key] = patch.sample_index
        get_session_state().focused_patch = FocusedPatch(patch.sample_index, patch.bounds)

    for letter, model in zip("AB", comparison.models, strict=True):
        st.markdown(f"**Where {letter} wins most**" if model.wins else f"{letter} is ahead in no patch.")
        for index, (column, patch) in enumerate(zip(st.columns(4, gap="xsmall"), model.wins, strict=False)):
            thumbnail = get_patch_thumbnail(get_workspace(), samples[patch.sample_index], patch.bounds)
            column.image(thumbnail, width="stretch")
            column.button(
                f"+{patch.accuracy_difference:.0f}%",
                key=f"win-{letter}-{index}",
                help=f"{letter} has this many more of the patch's pixels right. Show it on the map.",
                on_click=focus_patch,
                args=[patch],
                width="stretch",
            )


def show_comparison_metrics(comparison: ComparisonResult, cli_args: Sequence[object]) -> None:
    """Show the metrics table and both confusion matrices. `cli_args` is the command that computes them."""
    table_column, confusion_column = st.columns([3, 2], gap="medium")
    with table_column:
        st.subheader("Scores", anchor=False)
        table = build_metrics_table(comparison)
        show_table(table, 16)
        with st.container(horizontal=True, gap="xsmall"):
            show_table_downloads(table, "scores")
            with st.popover("Command"):
                show_command(cli_args)
    with confusion_column:
        for letter, model in zip("AB", comparison.models, strict=True):
            show_figure(build_confusion_figure(letter, model.confusion_matrix, comparison.classes))
        with st.container(horizontal=True, gap="xsmall"):
            show_table_downloads(build_confusion_table(comparison), "confusion")


def show_profiling_results(models: Sequence[CatalogEntry]) -> None:
    """Show the models' size, latency and memory use, which are measured on request."""
    st.subheader("Cost of one 512 × 512 patch", anchor=False)
    cached_profiles = get_cached_profile(get_workspace(), models)
    if job := cached_profiles.find_job():
        show_job_status(job)
        return
    profiles = cached_profiles.read_result()
    if profiles is None:
        st.button("Measure on this machine", icon=":material/timer:", on_click=cached_profiles.submit_job)
        return
    table = Table([profile.model_dump() for profile in profiles])
    show_table(table)
    st.caption("Multiply-accumulates are counted as the networks run here, with their decoders' linear layers fused.")
    with st.container(horizontal=True, gap="xsmall"):
        st.button("Measure again", icon=":material/timer:", on_click=cached_profiles.submit_job)
        show_table_downloads(table, "cost")

"""Compare page: where two models disagree, and which one is correct."""

import streamlit as st

from dashboard.components.dataset_preview import open_dataset, show_sample_crops
from dashboard.components.map_viewer import pop_selected_points
from dashboard.components.messages import display_errors, display_progress, format_user_error
from dashboard.components.scene_settings import prepare_scene, show_disable_resampling_button
from dashboard.components.selectors import select_model, select_scene_or_dataset
from dashboard.session import get_session_state, get_workspace, open_prediction_store
from dashboard.views import comparison_results
from dashboard.views.comparison_map import confirm_class_merges, show_comparison_map
from dashboard.views.studies import show_b4_pair_links
from gmb.errors import PixelSizeError
from gmb.workspace import comparison_service
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.comparison_service import DEFAULT_MODEL_B, ClassMergeStore, ModelPair
from gmb.workspace.prediction_store import predict_with_both_models
from gmb.workspace.result_cache import get_cached_comparison
from gmb.workspace.study_service import select_pair_for_comparison


def main() -> None:
    """Show the selectors and the comparison. The query parameter `study` selects that study's pair of models."""
    with st.container(), display_errors():
        if study_name := st.query_params.pop("study", None):
            select_pair_for_comparison(get_workspace(), study_name)
    column_a, column_b, input_column, button_column = st.columns([3, 3, 3, 1.8], vertical_alignment="bottom")
    with column_a:
        model_a = select_model("Model", "Model A")
    with column_b:
        model_b = select_model("Model B", "Model B", default=DEFAULT_MODEL_B)
    with input_column:
        input_entry, has_labels = select_scene_or_dataset()
    with button_column:
        show_b4_pair_links()

    pair = ModelPair([model_a, model_b])
    show_comparison = show_dataset_comparison if has_labels else show_scene_comparison
    with st.container(), display_errors():
        try:
            show_comparison(input_entry, pair)
        except PixelSizeError as error:
            st.warning(format_user_error(error))
            show_disable_resampling_button(input_entry)
    comparison_results.show_profiling_results(pair.entries)


def show_scene_comparison(entry: CatalogEntry, pair: ModelPair) -> None:
    """Show both predictions of the clicked patches of an unlabeled scene, and their disagreement."""
    scenes = prepare_scene(entry)
    if scenes is None:
        return
    class_mapping = confirm_class_merges(ClassMergeStore(get_workspace(), pair, None))
    if class_mapping is None:
        return
    main_column, side_column = st.columns([3, 1], gap="medium")
    with side_column, st.container(), display_progress() as progress:
        stores = [open_prediction_store(entry, model_entry) for model_entry in pair.entries]
        predicted_bounds = predict_with_both_models(stores, pop_selected_points(entry.id, scenes[0].grid), progress)
    regions = [comparison_service.build_scene_region(stores, bounds, class_mapping) for bounds in predicted_bounds]
    with main_column:
        show_comparison_map(entry.id, scenes, regions, class_mapping.classes, pair.display_names)
    with side_column:
        if regions:
            comparison_results.show_disagreement(regions[-1], stores)
        comparison_results.show_scene_jobs(stores, predicted_bounds)
        st.caption("To see which is right, compare them on a data set with labels.")
        comparison_results.show_caveats(pair.describe_training_differences())


def show_dataset_comparison(entry: CatalogEntry, pair: ModelPair) -> None:
    """Show both predictions of one image of a dataset, and the metrics of its split."""
    workspace = get_workspace()
    dataset = open_dataset(entry)
    merge_store = ClassMergeStore(workspace, pair, dataset.class_names)
    class_mapping = confirm_class_merges(merge_store)
    if class_mapping is None:
        return
    main_column, side_column = st.columns([3, 1], gap="medium")
    selector_row = side_column.container(horizontal=True, gap="xsmall", wrap=False)
    split = selector_row.selectbox("Split", comparison_service.list_comparable_splits(dataset), width=100)
    cached_comparison = get_cached_comparison(workspace, entry, split, pair.entries, merge_store.load_merges())
    comparison = cached_comparison.read_result()
    if comparison is None:
        with side_column:
            comparison_results.show_comparison_job(cached_comparison, entry)
        with main_column:
            show_sample_crops(entry, dataset)
        return

    samples = dataset.get_split(split)
    image_key = f"image {entry.id} {split}"
    image_index = selector_row.selectbox(
        "Image", range(len(samples)), format_func=lambda index: comparison.images[index].name, key=image_key
    )
    sample = samples[image_index]
    region = comparison_service.build_sample_region(
        workspace, pair, comparison.images[image_index].map_filenames, dataset, sample, class_mapping
    )
    patch = get_session_state().focused_patch
    with main_column:
        show_comparison_map(
            f"{image_key} {image_index}",
            (sample.scene, None),
            [region],
            class_mapping.classes,
            pair.display_names,
            focus_bounds=patch.bounds if patch and patch.image_index == image_index else None,
        )
        comparison_results.show_caveats(comparison.caveats)
    with side_column:
        comparison_results.show_comparison_summary(comparison)
        comparison_results.show_patch_gallery(comparison, samples, image_key)
    comparison_results.show_comparison_metrics(comparison, cached_comparison.cli_args)


if __name__ == "__main__":
    main()

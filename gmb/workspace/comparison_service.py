"""Set up the comparison of two models: class merges, compared regions and their images."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from gmb.class_mapping import IGNORE_CLASS_NAME, ClassMapping, ClassMerges, suggest_merges
from gmb.classes import build_class_palette, get_class_colors, normalize_class_name
from gmb.datasets.dataset import SegmentationDataset
from gmb.datasets.samples import Sample
from gmb.errors import ConfigError
from gmb.evaluation.comparability import describe_training_differences
from gmb.geo.grid import PixelBounds
from gmb.models.hub import BUNDLED_MODEL_PAIR
from gmb.rendering import comparison_layers
from gmb.rendering.comparison_layers import CategoricalLayer, CategoricalStyle, ClassSource, LabelSource
from gmb.rendering.layers import FileLayer
from gmb.rendering.tiles import Layer
from gmb.storage.hashing import compute_short_digest
from gmb.workspace.catalog import CatalogEntry
from gmb.workspace.model_service import read_entry_card
from gmb.workspace.prediction_store import PredictionStore
from gmb.workspace.result_cache import get_predictions_directory
from gmb.workspace.workspace import Workspace

DEFAULT_MODEL_B = BUNDLED_MODEL_PAIR[1]
_THUMBNAIL_SIZE = (160, 160)


class ModelPair:
    """Models A and B, with their model cards."""

    def __init__(self, entries: Sequence[CatalogEntry]) -> None:
        self.entries = entries
        self._cards = [read_entry_card(entry) for entry in entries]

    @property
    def class_names_by_model(self) -> list[Sequence[str]]:
        """The classes of A and of B."""
        return [card.classes for card in self._cards]

    @property
    def display_names(self) -> list[str]:
        """Each model's letter, name and architecture."""
        return [
            f"{letter}: {entry.name} ({card.display_name})"
            for letter, entry, card in zip("AB", self.entries, self._cards, strict=True)
        ]

    def describe_training_differences(self) -> list[str]:
        """List the differences in training that confound a comparison of the architectures."""
        return describe_training_differences(self._cards)


class ClassMergeStore:
    """The merges that the user confirmed for one combination of model classes and label classes."""

    def __init__(self, workspace: Workspace, pair: ModelPair, label_class_names: Sequence[str] | None) -> None:
        self._workspace = workspace
        self._model_classes = pair.class_names_by_model
        self._label_classes = label_class_names
        self.selection_name = f"Classes {compute_short_digest(self._model_classes, label_class_names)}"

    def load_merges(self) -> ClassMerges:
        """Return the confirmed merges, which are empty at first."""
        merges: ClassMerges = json.loads(self._workspace.get_selection(self.selection_name) or "{}")
        return merges

    def save_merges(self, merges: ClassMerges) -> None:
        """Store `merges`. Raises ConfigError if the classes still differ after merging."""
        ClassMapping.from_merges(self._model_classes, self._label_classes, merges)
        self._workspace.set_selection(self.selection_name, json.dumps(merges))

    def clear_merges(self) -> None:
        """Discard the confirmed merges."""
        self._workspace.set_selection(self.selection_name, "")

    def find_class_mapping(self) -> ClassMapping | None:
        """Return the mapping onto common classes, or None if the classes differ under the confirmed merges."""
        try:
            return ClassMapping.from_merges(self._model_classes, self._label_classes, self.load_merges())
        except ConfigError:
            return None

    def suggest_merges(self) -> ClassMerges:
        """Suggest a target for every class."""
        return suggest_merges([*self._model_classes, *([self._label_classes] if self._label_classes else [])])

    def list_targets(self, class_name: str) -> list[str]:
        """List the classes that `class_name` can be merged into. Only a class that no model has can be ignored."""
        suggestions = self.suggest_merges()
        targets = list(dict.fromkeys([*suggestions.values(), *suggestions]))
        if all(normalize_class_name(name) != class_name for names in self._model_classes for name in names):
            targets.append(IGNORE_CLASS_NAME)
        return targets


@dataclass(frozen=True)
class ComparisonRegion:
    """A region that both models have predicted, with its labels if it has any."""

    bounds: PixelBounds
    source_a: ClassSource
    source_b: ClassSource
    label_source: ClassSource | None = None

    @property
    def difference_style(self) -> CategoricalStyle:
        """With labels, colors by which model is correct. Without, colors where the models disagree."""
        return comparison_layers.CORRECTNESS_STYLE if self.label_source else comparison_layers.DISAGREEMENT_STYLE

    def build_difference_layer(self) -> CategoricalLayer:
        """Build the layer of the pixels where the models disagree."""
        sources = [source for source in (self.source_a, self.source_b, self.label_source) if source]
        return CategoricalLayer(self.difference_style, sources)

    def compute_disagreement(self) -> float:
        """Return the fraction of the valid pixels where the models disagree."""
        return sum(self.build_difference_layer().compute_fractions().values())

    def render_png(self, image_layer: Layer, class_names: Sequence[str], display_names: Sequence[str]) -> bytes:
        """Render the image, the labels, both predictions and their difference side by side."""
        class_style = build_class_style(class_names)
        sources = {"Labels": self.label_source, display_names[0]: self.source_a, display_names[1]: self.source_b}
        panels: dict[str, Layer | None] = {"Image": None}
        panels |= {title: CategoricalLayer(class_style, [source]) for title, source in sources.items() if source}
        title = "Right in A alone (blue), in B alone (orange)" if self.label_source else "Where they disagree"
        panels[title] = self.build_difference_layer()
        buffer = io.BytesIO()
        comparison_layers.render_comparison_figure(image_layer, self.bounds, panels).save(buffer, "PNG")
        return buffer.getvalue()


def build_class_style(class_names: Sequence[str]) -> CategoricalStyle:
    """Build the style that draws each class in its default color."""
    return comparison_layers.build_class_style(dict(zip(class_names, get_class_colors(class_names), strict=True)))


def build_scene_region(
    stores: Sequence[PredictionStore], bounds: PixelBounds, class_mapping: ClassMapping
) -> ComparisonRegion:
    """Build the region of a scene that both `stores` have a prediction of."""
    source_a, source_b = zip((store.build_layer(bounds) for store in stores), class_mapping.indices, strict=True)
    return ComparisonRegion(bounds, source_a, source_b)


def build_sample_region(
    workspace: Workspace,
    pair: ModelPair,
    prediction_filenames: Sequence[str],
    dataset: SegmentationDataset,
    sample: Sample,
    class_mapping: ClassMapping,
) -> ComparisonRegion:
    """Build the region of a labeled `sample` from the two predictions that a comparison job wrote."""
    directory = get_predictions_directory(workspace)
    layer_a, layer_b = (
        FileLayer(directory / filename, sample.scene.grid, sample.bounds, build_class_palette(class_names))
        for filename, class_names in zip(prediction_filenames, pair.class_names_by_model, strict=True)
    )
    indices_a, indices_b, label_indices = class_mapping.indices
    label_source = (LabelSource(dataset, sample), label_indices)
    return ComparisonRegion(sample.bounds, (layer_a, indices_a), (layer_b, indices_b), label_source)


def list_comparable_splits(dataset: SegmentationDataset) -> list[str]:
    """List the splits that have samples, held-out splits first, and then `all`."""
    splits = {sample.split for sample in dataset.samples}
    return [name for name in ("val", "test", "train", "all") if name in splits or name == "all"]


def get_patch_thumbnail(workspace: Workspace, sample: Sample, bounds: PixelBounds) -> Image.Image:
    """Return a cached thumbnail of the pixels of `sample` within `bounds`."""
    scene = sample.scene
    return workspace.resources.get_or_create(
        "patch thumbnail",
        (compute_short_digest(scene.paths, scene.fingerprint, scene.radiometric_scales), bounds),
        lambda: Image.fromarray(scene.read_image(bounds).rgb).resize(_THUMBNAIL_SIZE),
        max_size=64,
    )

"""Classes are matched by name, and merged only as specified."""

import pytest

from gmb.class_mapping import ClassMapping, parse_merges
from gmb.classes import BINARY_CLASSES, NO_DATA, VEGETATION_CLASSES
from gmb.errors import ConfigError


def test_classes_match_regardless_of_order_and_spelling():
    models = [VEGETATION_CLASSES, ("Tree", "background", "low_vegetation")]
    assert ClassMapping.from_merges(models, VEGETATION_CLASSES).indices == [[0, 1, 2], [2, 0, 1], [0, 1, 2]]


def test_unknown_class_names_do_not_match():
    assert ClassMapping.from_names(("background", "water"), BINARY_CLASSES) is None


def test_synonyms_of_binary_classes_match_vegetation_classes():
    mapping = ClassMapping.from_names(("Vegetation", "other"), VEGETATION_CLASSES)
    assert mapping == ClassMapping(BINARY_CLASSES, [[1, 0], [0, 1, 1]])


@pytest.mark.parametrize(("target", "expected"), [(BINARY_CLASSES, [0, 1, 1]), (("vegetation", "other"), [1, 0, 0])])
def test_source_classes_follow_the_target_order(target, expected):
    assert ClassMapping.from_source(VEGETATION_CLASSES, target) == ClassMapping(target, [expected])


def test_binary_source_does_not_map_onto_three_classes():
    assert ClassMapping.from_source(BINARY_CLASSES, VEGETATION_CLASSES) is None


def test_ignored_label_class_maps_to_nodata():
    mapping = ClassMapping.from_merges([BINARY_CLASSES] * 2, (*BINARY_CLASSES, "water"), {"water": "ignore"})
    assert mapping.lookup_tables[2][[0, 1, 2, NO_DATA]].tolist() == [0, 1, NO_DATA, NO_DATA]


def test_merge_of_unknown_class_is_rejected():
    with pytest.raises(ConfigError, match="trees"):
        ClassMapping.from_merges([VEGETATION_CLASSES, BINARY_CLASSES], None, parse_merges("trees=green space"))

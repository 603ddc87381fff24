"""Map the classes of models and labels to one common list of classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gmb.classes import (
    BINARY_CLASSES,
    NO_DATA,
    VEGETATION_CLASSES,
    build_class_lookup,
    get_canonical_name,
    normalize_class_name,
)
from gmb.errors import ConfigError, Parameter, format_list

IGNORE_CLASS_NAME = "ignore"
ClassMerges = Mapping[str, str]
"""Maps a normalized class name to the name of the class that it is merged into."""

_MERGE = Parameter("merge")


@dataclass(frozen=True)
class ClassMapping:
    """A common list of classes, and how several input lists map to it."""

    classes: tuple[str, ...]
    indices: list[list[int]]
    """For each input list, the index in `classes` of each of its classes. An ignored class has `NO_DATA`."""

    @cached_property
    def lookup_tables(self) -> list[NDArray[np.uint8]]:
        """For each input list, the 256-entry table that converts a class raster to indices in `classes`."""
        return [build_class_lookup(indices) for indices in self.indices]

    @classmethod
    def from_names(cls, first: Sequence[str], second: Sequence[str]) -> Self | None:
        """Match two lists by name or known synonym, or return None if they do not match.

        The common classes are `first`, unless low vegetation and tree are merged to match a binary list.
        """
        for normalize_name in (normalize_class_name, get_canonical_name):
            first_names = [normalize_name(name) for name in first]
            second_names = [normalize_name(name) for name in second]
            if sorted(first_names) == sorted(second_names) and len(set(first_names)) == len(first_names):
                return cls(tuple(first), [list(range(len(first))), [first_names.index(name) for name in second_names]])
        name_sets = {frozenset(first_names), frozenset(second_names)}
        if name_sets != {frozenset(BINARY_CLASSES), frozenset(VEGETATION_CLASSES)}:
            return None
        indices = [[int(name != BINARY_CLASSES[0]) for name in names] for names in (first_names, second_names)]
        return cls(BINARY_CLASSES, indices)

    @classmethod
    def from_source(cls, source: Sequence[str], target: Sequence[str]) -> Self | None:
        """Map the single input list `source` onto `target`, or return None if it does not distinguish its classes."""
        common = cls.from_names(target, source)
        if common is None or len(common.classes) < len(target):
            return None
        target_indices, source_indices = common.indices
        return cls(tuple(target), [[target_indices.index(index) for index in source_indices]])

    @classmethod
    def from_merges(
        cls, models: Sequence[Sequence[str]], labels: Sequence[str] | None, merges: ClassMerges | None = None
    ) -> Self:
        """Match the class lists of two models and, if given, of labels. The input lists are in that order.

        Raises:
            ConfigError: If the models' classes differ after `merges` is applied.
        """
        class_lists = [*models, labels] if labels else list(models)
        name_lists = _normalize_lists(class_lists)
        merges = merges or {}
        if unknown_names := sorted(set(merges).difference(*name_lists)):
            raise ConfigError(t"{_MERGE} names {format_list(unknown_names)}, which no model or label has as a class.")
        are_models_equal = sorted(name_lists[0]) == sorted(name_lists[1])
        if labels and are_models_equal and not merges and (common := cls.from_names(labels, models[0])):
            label_indices, model_indices = common.indices
            index_by_name = dict(zip(name_lists[0], model_indices, strict=True))
            indices = [[index_by_name[name] for name in names] for names in name_lists[:-1]]
            return cls(common.classes, [*indices, label_indices])
        merged_lists = [[merges.get(name, name) for name in names] for names in name_lists]
        classes = tuple(dict.fromkeys(name for name in merged_lists[-1] if name != IGNORE_CLASS_NAME))
        if len(classes) < 2 or any(set(names) != set(classes) for names in merged_lists[:-1]):
            subject = "The models and the labels" if labels else "The models"
            actual = "; ".join(", ".join(dict.fromkeys(names)) for names in merged_lists)
            suggestion = Parameter("merge", f'"{format_merges(suggest_merges(class_lists))}"')
            raise ConfigError(
                t"{subject} must have the same two or more classes, and have: {actual}. "
                t"Specify how they match, such as {suggestion}."
            )
        index_by_name = {IGNORE_CLASS_NAME: NO_DATA} | {name: index for index, name in enumerate(classes)}
        return cls(classes, [[index_by_name[name] for name in names] for names in merged_lists])


def suggest_merges(class_lists: Sequence[Sequence[str]]) -> dict[str, str]:
    """Merge vegetation into green space if any list is binary, or else classes that a list lacks into background."""
    name_lists = _normalize_lists(class_lists)
    all_names = dict.fromkeys(name for names in name_lists for name in names)
    if any(sorted(map(get_canonical_name, names)) == list(BINARY_CLASSES) for names in name_lists):
        merges = {name: get_canonical_name(name) for name in all_names}
        return merges | {name: BINARY_CLASSES[1] for name in VEGETATION_CLASSES[1:] if name in all_names}
    return {name: name if all(name in names for names in name_lists) else BINARY_CLASSES[0] for name in all_names}


def parse_merges(text: str) -> dict[str, str]:
    """Parse entries such as `tree=green space,lawn=green space`."""
    merges: dict[str, str] = {}
    for entry in filter(str.strip, re.split("[,;]", text)):
        name, _, target = map(normalize_class_name, entry.partition("="))
        if not name or not target:
            raise ConfigError(t"{_MERGE} expects entries such as tree=green space,lawn=green space; got {text!r}.")
        if merges.setdefault(name, target) != target:
            raise ConfigError(t"{_MERGE} gives {name!r} more than one target.")
    return merges


def format_merges(merges: ClassMerges) -> str:
    """Return the text that `parse_merges` reads."""
    return ",".join(f"{name}={target}" for name, target in merges.items() if name != target)


def _normalize_lists(class_lists: Sequence[Sequence[str]]) -> list[list[str]]:
    return [[normalize_class_name(name) for name in names] for names in class_lists]

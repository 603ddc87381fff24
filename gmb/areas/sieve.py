"""Reclassify small vegetation patches as background, block by block. A patch may span any number of blocks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gmb.areas.class_raster import ClassRaster, compute_class_mask
from gmb.classes import normalize_class_name
from gmb.errors import AreaError, Parameter
from gmb.geo.grid import PixelBounds
from gmb.progress import ProgressCallback


class SieveFilter:
    """Remove 4-connected vegetation patches smaller than `min_patch_area`, in square meters."""

    def __init__(
        self,
        class_raster: ClassRaster,
        vegetation_indices: Sequence[int],
        min_patch_area: float,
        progress: ProgressCallback,
    ) -> None:
        if class_raster.info.pixel_size is None:
            raise AreaError(
                t"{class_raster.info.path} has no coordinates, so a minimum patch area needs {Parameter('pixel_size')}."
            )
        class_names = [normalize_class_name(name) for name in class_raster.info.classes]
        if "background" not in class_names:
            raise AreaError(f"{class_raster.info.path} has no class named background to assign to small patches.")
        self._class_raster = class_raster
        self._vegetation_indices = vegetation_indices
        self._min_patch_area = min_patch_area
        self._background_index = class_names.index("background")
        self._edge_components: dict[PixelBounds, tuple[NDArray, NDArray]] = {}
        """For each block, the labels of the components that touch its edge, and their node IDs."""
        self._node_patch_areas = self._merge_edge_components(progress)

    def read_block(self, block: PixelBounds) -> NDArray[np.uint8]:
        """Read one of the raster's `data_blocks`, with small patches removed."""
        values, labels, areas = self._label_components(block)
        edge_labels, node_ids = self._edge_components[block]
        areas[edge_labels] = self._node_patch_areas[node_ids]
        areas[0] = np.inf  # label 0 is not vegetation
        values[(areas < self._min_patch_area).take(labels)] = self._background_index
        return values

    def _merge_edge_components(self, progress: ProgressCallback) -> NDArray:
        """Build a graph of the components that touch a block edge. Return the area of each node's merged patch."""
        node_areas = [np.empty(0)]
        links = [np.empty((2, 0), int)]
        node_count = 0
        open_edges: dict[tuple[str, int, int], NDArray] = {}
        for block in self._class_raster.iterate_data_blocks("Measuring patches", progress):
            _, labels, areas = self._label_components(block)
            edges = labels[0], labels[:, 0], labels[-1], labels[:, -1]
            edge_labels = np.setdiff1d(np.concatenate(edges), [0])
            node_ids = np.full(len(areas), -1)
            node_ids[edge_labels] = node_count + np.arange(len(edge_labels))
            self._edge_components[block] = edge_labels, node_ids[edge_labels]
            node_count += len(edge_labels)
            node_areas.append(areas[edge_labels])
            edge_pairs = (
                (("horizontal", block.top, block.left), ("horizontal", block.bottom, block.left), *edges[::2]),
                (("vertical", block.top, block.left), ("vertical", block.top, block.right), *edges[1::2]),
            )
            for start_key, end_key, start_labels, end_labels in edge_pairs:
                if start_key in open_edges:
                    pairs = np.array([open_edges.pop(start_key), node_ids[start_labels]])
                    links.append(np.unique(pairs[:, (pairs >= 0).all(axis=0)], axis=1))
                open_edges[end_key] = node_ids[end_labels]
        sources, targets = np.hstack(links)
        graph = coo_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
        _, patch_ids = connected_components(graph, directed=False)
        return np.asarray(np.bincount(patch_ids, np.concatenate(node_areas))[patch_ids])

    def _label_components(self, block: PixelBounds) -> tuple[NDArray[np.uint8], NDArray, NDArray]:
        """Return the block's classes, its component labels, and the area of each label."""
        values = self._class_raster.read_classes(block)
        pixel_areas = self._class_raster.info.compute_pixel_areas(block)
        labels = ndimage.label(compute_class_mask(values, self._vegetation_indices))[0]
        return values, labels, np.bincount(labels.ravel(), np.broadcast_to(pixel_areas, block.shape).ravel())

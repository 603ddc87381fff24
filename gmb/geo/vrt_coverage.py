"""Derive the mask of the pixels that a VRT's sources cover. GDAL reads a gap between sources as valid zeros."""

import copy
from xml.etree.ElementTree import Element, SubElement, tostring

import rasterio

from gmb.geo.vrt import get_source_bounds, list_source_elements, parse_nested_vrt


def build_coverage_vrt(root: Element, band_index: int, depth: int = 0) -> str | None:
    """Return a one-band VRT that is 255 where a source writes to band `band_index`, and 0 elsewhere.

    Returns None if the sources cover every pixel. GDAL evaluates the result, so windows and rounding match the data's.
    """
    if root.get("subClass") == "VRTWarpedDataset":
        return _build_warped_coverage(root, band_index, depth)
    band = root.findall("VRTRasterBand")[band_index]
    if root.get("subClass") or band.get("subClass") == "VRTRawRasterBand":
        return None
    coverage, coverage_band = _create_vrt(root.attrib["rasterXSize"], root.attrib["rasterYSize"])
    has_gaps = not _covers_extent(root)
    has_nodata = band.find("NoDataValue") is not None and band.findtext("HideNoDataValue", "0") == "0"
    for source in list_source_elements(band):
        entry = SubElement(coverage_band, "ComplexSource")
        entry.extend(child for child in source if child.tag in ("SrcRect", "DstRect"))
        filters = [child for child in source if child.tag in ("NODATA", "UseMaskBand")]
        nested = _build_source_coverage(source.findtext("SourceFilename"), source.findtext("SourceBand", "1"), depth)
        if nested and not filters:
            SubElement(entry, "SourceFilename").text = nested
            has_gaps = True
            continue
        entry.extend(child for child in source if child.tag in ("SourceFilename", "SourceBand", "SourceProperties"))
        SubElement(entry, "ScaleOffset").text = "255"
        SubElement(entry, "ScaleRatio").text = "0"  # without a filter, GDAL then reads no source pixel
        if not has_nodata:
            entry.extend(filters)
            has_gaps |= bool(filters)
    return tostring(coverage, "unicode") if has_gaps else None


def _build_source_coverage(name: str | None, band_number: str, depth: int) -> str | None:
    root = parse_nested_vrt(name, depth)
    if root is None or not band_number.isdecimal():
        return None
    return build_coverage_vrt(root, int(band_number) - 1, depth + 1)


def _build_warped_coverage(root: Element, band_index: int, depth: int) -> str | None:
    options = root.find("GDALWarpOptions")
    name = root.findtext("GDALWarpOptions/SourceDataset")
    if options is None or name is None:
        return None
    mapping = options.find(f"BandList/BandMapping[@dst='{band_index + 1}']")
    source_coverage = _build_source_coverage(name, "1" if mapping is None else mapping.attrib["src"], depth)
    if source_coverage is None:
        with rasterio.open(name) as source:
            constant, constant_band = _create_vrt(source.width, source.height)
        SubElement(constant_band, "NoDataValue").text = "255"
        SubElement(constant_band, "HideNoDataValue").text = "1"
        source_coverage = tostring(constant, "unicode")
    coverage, coverage_band = _create_vrt(root.attrib["rasterXSize"], root.attrib["rasterYSize"])
    coverage.set("subClass", "VRTWarpedDataset")
    coverage_band.set("subClass", "VRTWarpedRasterBand")
    coverage.extend(child for child in root if child.tag in ("BlockXSize", "BlockYSize"))
    coverage_options = SubElement(coverage, "GDALWarpOptions")
    coverage_options.extend(copy.deepcopy(child) for child in options if child.tag in ("Transformer", "Cutline"))
    SubElement(coverage_options, "Option", name="INIT_DEST").text = "0"
    SubElement(coverage_options, "SourceDataset").text = source_coverage
    SubElement(SubElement(coverage_options, "BandList"), "BandMapping", src="1", dst="1")
    return tostring(coverage, "unicode")


def _create_vrt(width: object, height: object) -> tuple[Element, Element]:
    root = Element("VRTDataset", rasterXSize=str(width), rasterYSize=str(height))
    return root, SubElement(root, "VRTRasterBand", dataType="Byte", band="1")


def _covers_extent(root: Element) -> bool:
    import shapely

    bounds = get_source_bounds(root)
    if bounds is None:
        return True
    top, left, bottom, right = bounds.round().T
    extent = shapely.box(0, 0, int(root.attrib["rasterXSize"]), int(root.attrib["rasterYSize"]))
    return bool(shapely.union_all(shapely.box(left, top, right, bottom)).covers(extent))

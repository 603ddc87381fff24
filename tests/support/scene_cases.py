"""Scene variants and their expected results, for the CLI tests and the dashboard tests."""

from dataclasses import dataclass, field

import numpy as np
import rasterio.shutil
from affine import Affine
from PIL import Image

import gmb
from tests.support.factories import NO_GEOREFERENCE, make_image, make_offset_profile, read_raster, write_raster

SCENE_CASES = {}
RGB_BAND_NAMES = ("red", "green", "blue")
ROW_INDICES, COLUMN_INDICES = np.indices((256, 256))
FOOTPRINT_MASK = abs(ROW_INDICES - 128) + abs(COLUMN_INDICES - 128) < 190
"""The valid pixels of an orthophoto whose four corners are nodata."""


@dataclass
class ExpectedResult:
    """The expected outcome of predicting `path`. The default is an exact match with the prediction of a plain file."""

    path: object
    min_agreement: float = 1
    valid_mask: object = None
    mask_tolerance: float = 0
    shape: tuple = (256, 256)
    error_substrings: tuple = ()
    reader_description: dict = field(default_factory=dict)
    resampled_path: object = None
    """The scene at the model's pixel size. If set, its prediction replaces that of the plain file."""

    def assert_matches(self, classes, reader_description, clean_map):
        assert classes.shape == self.shape
        valid = np.ones(classes.shape, bool) if self.valid_mask is None else self.valid_mask
        assert np.mean((classes != 255) != valid) <= self.mask_tolerance
        if self.resampled_path:
            output_path = self.resampled_path.with_name("map.tif")
            gmb.predict(self.resampled_path, output_path, resample=False, overwrite=True)
            clean_map = np.asarray(
                Image.fromarray(read_raster(output_path)).resize(self.shape[::-1], Image.Resampling.NEAREST)
            )
        if self.min_agreement:
            # Next to nodata the context that separates the vegetation classes is missing. Black fill gives 81%.
            is_equal = classes == clean_map if valid.all() else (classes > 0) == (clean_map > 0)
            assert np.mean(is_equal[valid & (classes != 255)]) >= self.min_agreement
        for key, substring in self.reader_description.items():
            assert substring in reader_description[key]


def register_case(write_case):
    SCENE_CASES[write_case.__name__] = write_case
    return write_case


def add_collar(value, values=None):
    values = make_image() if values is None else values
    return np.where(FOOTPRINT_MASK, values, value).astype(values.dtype)


def write_resampled_reference(directory, size):
    """Write `make_image()` resized to `size` × `size` pixels, without using the reader's resampling."""
    image = Image.fromarray(np.dstack(make_image())).resize((size, size), Image.Resampling.BILINEAR)
    return write_raster(directory / "reference" / "a.tif", np.moveaxis(np.asarray(image), 2, 0))


@register_case
def write_tiled_compressed_tiff(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(), tiled=True, compress="zstd", interleave="band")
    )


@register_case
def write_jpeg_2000(directory):
    return ExpectedResult(
        write_raster(directory / "a.jp2", make_image(), driver="JP2OpenJPEG", reversible=True, quality=100)
    )


@register_case
def write_png_with_world_file(directory):
    Image.fromarray(np.dstack(make_image())).save(directory / "a.png")
    (directory / "a.pgw").write_bytes(b"0.5\r\n0\r\n0\r\n-0.5\r\n593000.25\r\n5746999.75\r\n")
    return ExpectedResult(directory / "a.png", reader_description={"Pixel size": "0.5 m"})


@register_case
def write_jpeg(directory):
    Image.fromarray(np.dstack(make_image())).save(directory / "a.jpg", quality=98, subsampling=0)
    return ExpectedResult(directory / "a.jpg", min_agreement=0.97)


@register_case
def write_single_source_vrt(directory):
    rasterio.shutil.copy(write_raster(directory / "a.tif", make_image()), directory / "a.vrt", driver="VRT")
    return ExpectedResult(directory / "a.vrt")


@register_case
def write_bgr_with_color_tags(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image()[::-1], color_tags=RGB_BAND_NAMES[::-1], photometric="minisblack")
    )


@register_case
def write_bgr_with_descriptions(directory):
    return ExpectedResult(write_raster(directory / "a.tif", make_image()[::-1], band_names=("Blue", "Green", "Red")))


@register_case
def write_false_color(directory):
    path = write_raster(directory / "a.tif", make_image(band_count=4)[[3, 0, 1]], band_names=("NIR", "Red", "Green"))
    return ExpectedResult(path, error_substrings=("a.tif", "false-color"))


@register_case
def write_constant_with_16_bit_alpha(directory):
    values = np.stack([*np.full((3, 256, 256), 204), 255 * (COLUMN_INDICES < 128)]).astype(np.uint16)
    return ExpectedResult(
        write_raster(directory / "a.tif", values, color_tags=(*RGB_BAND_NAMES, "alpha")),
        min_agreement=0,
        valid_mask=COLUMN_INDICES < 128,
    )


@register_case
def write_four_untagged_8_bit_bands(directory):
    path = write_raster(directory / "a.tif", make_image(band_count=4), photometric="minisblack")
    return ExpectedResult(path, reader_description={"Bands": "red, green, blue, nir"})


@register_case
def write_four_untagged_16_bit_bands(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(band_count=4) * np.uint16(257)),
        error_substrings=("a.tif", "--bands"),
    )


@register_case
def write_8_bit_values_as_uint16(directory):
    return ExpectedResult(write_raster(directory / "a.tif", make_image().astype(np.uint16), band_names=RGB_BAND_NAMES))


@register_case
def write_11_bit_values(directory):
    return ExpectedResult(
        write_raster(
            directory / "a.tif", (make_image() * (2047 / 255)).round().astype(np.uint16), band_names=RGB_BAND_NAMES
        )
    )


@register_case
def write_12_bit_values(directory):
    return ExpectedResult(
        write_raster(
            directory / "a.tif", (make_image() * (4095 / 255)).round().astype(np.uint16), band_names=RGB_BAND_NAMES
        )
    )


@register_case
def write_16_bit_values(directory):
    return ExpectedResult(write_raster(directory / "a.tif", make_image() * np.uint16(257), band_names=RGB_BAND_NAMES))


@register_case
def write_float_values(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", (make_image() / 255).astype(np.float32), band_names=RGB_BAND_NAMES)
    )


@register_case
def write_nodata_as_value(directory):
    return ExpectedResult(
        write_raster(
            directory / "a.tif",
            add_collar(65535, make_image().astype(np.uint16)),
            nodata=65535,
            band_names=RGB_BAND_NAMES,
        ),
        0.9,
        FOOTPRINT_MASK,
    )


@register_case
def write_nodata_as_nan(directory):
    return ExpectedResult(
        write_raster(
            directory / "a.tif", add_collar(np.nan, (make_image() / 255).astype(np.float32)), band_names=RGB_BAND_NAMES
        ),
        0.9,
        FOOTPRINT_MASK,
    )


@register_case
def write_nodata_as_mask(directory):
    return ExpectedResult(write_raster(directory / "a.tif", add_collar(90), mask=FOOTPRINT_MASK), 0.9, FOOTPRINT_MASK)


@register_case
def write_nodata_as_first_alpha_band(directory):
    values = np.concatenate([FOOTPRINT_MASK[None] * np.uint8(255), add_collar(90)])
    return ExpectedResult(
        write_raster(directory / "a.tif", values, band_names=("alpha", *RGB_BAND_NAMES), photometric="minisblack"),
        0.9,
        FOOTPRINT_MASK,
    )


@register_case
def write_black_collar_with_shadow(directory):
    values = add_collar(0)
    values[:, 120:128, 120:128] = 0
    return ExpectedResult(
        write_raster(directory / "a.tif", values), 0.85, FOOTPRINT_MASK, reader_description={"No data": "black collar"}
    )


@register_case
def write_white_collar_with_roof(directory):
    values = add_collar(255)
    values[:, 120:128, 120:128] = 255
    return ExpectedResult(
        write_raster(directory / "a.tif", values), 0.85, FOOTPRINT_MASK, reader_description={"No data": "white collar"}
    )


@register_case
def write_jpeg_compressed_collar(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", add_collar(0), compress="jpeg", photometric="ycbcr"),
        0.85,
        FOOTPRINT_MASK,
        mask_tolerance=0.03,
    )


@register_case
def write_nir_tagged_as_alpha(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(band_count=4), color_tags=(*RGB_BAND_NAMES, "alpha")),
        reader_description={"Bands": "nir"},
    )


@register_case
def write_nodata_as_min_float(directory):
    values = add_collar(np.finfo(np.float32).min, (make_image() / 255).astype(np.float32))
    return ExpectedResult(write_raster(directory / "a.tif", values, band_names=RGB_BAND_NAMES), 0.9, FOOTPRINT_MASK)


@register_case
def write_png_with_data_in_alpha(directory):
    Image.fromarray(np.dstack(make_image(band_count=4))).save(directory / "a.png")
    return ExpectedResult(directory / "a.png", reader_description={"Bands": "blue, other"})


@register_case
def write_all_nodata(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", 0 * make_image(), nodata=0), error_substrings=("a.tif", "only nodata")
    )


@register_case
def write_single_band(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(band_count=1)), error_substrings=("a.tif", "red, green and blue")
    )


@register_case
def write_crs_in_degrees(directory):
    # At 52° N a degree is 68,678 m in x and 111,267 m in y.
    profile = {"crs": "EPSG:4326", "transform": Affine(0.5 / 68678, 0, 4.35, 0, -0.5 / 111267, 52)}
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(), **profile), reader_description={"Pixel size": "0.5 m"}
    )


@register_case
def write_web_mercator(directory):
    profile = {"crs": "EPSG:3857", "transform": Affine(0.82, 0, 1452000, 0, -0.82, 6872776)}  # Potsdam: cos is 0.61
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(), **profile), reader_description={"Pixel size": "0.50"}
    )


@register_case
def write_crs_in_feet(directory):
    profile = {"crs": "EPSG:2229", "transform": Affine(1.6404, 0, 6500000, 0, -1.6404, 1800000)}
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(), **profile), reader_description={"Pixel size": "0.5 m"}
    )


@register_case
def write_rotated_grid(directory):
    return ExpectedResult(
        write_raster(
            directory / "a.tif", make_image(), transform=make_offset_profile()["transform"] @ Affine.rotation(30)
        ),
        reader_description={"Pixel size": "0.5 m"},
    )


@register_case
def write_south_up_grid(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(), transform=Affine(0.5, 0, 593000, 0, 0.5, 5747000))
    )


@register_case
def write_without_georeference(directory):
    return ExpectedResult(
        write_raster(directory / "a.tif", make_image(), **NO_GEOREFERENCE), reader_description={"Pixel size": "unknown"}
    )


@register_case
def write_finer_than_model_range(directory):
    path = write_raster(directory / "a.tif", make_image(), transform=Affine(0.05, 0, 593000, 0, -0.05, 5747000))
    return ExpectedResult(
        path,
        min_agreement=0.98,
        reader_description={"Resampling": "to 0.174 m"},
        resampled_path=write_resampled_reference(directory, round(256 * 0.05 / 0.174)),
    )


@register_case
def write_at_max_pixel_size(directory):
    path = write_raster(directory / "a.tif", make_image(), transform=Affine(1.2, 0, 593000, 0, -1.2, 5747000))
    return ExpectedResult(
        path,
        min_agreement=0.96,
        reader_description={"Resampling": "to 0.6 m"},
        resampled_path=write_resampled_reference(directory, 512),
    )


@register_case
def write_above_max_pixel_size(directory):
    path = write_raster(directory / "a.tif", make_image(), transform=Affine(10, 0, 593000, 0, -10, 5747000))
    return ExpectedResult(path, error_substrings=("10 m", "0.6 m", "--no-resample"))


@register_case
def write_smaller_than_window(directory):
    return ExpectedResult(write_raster(directory / "a.tif", make_image(7, 45)), min_agreement=0, shape=(7, 45))


@register_case
def write_overlapping_files(directory):
    write_raster(directory / "tiles" / "west.tif", make_image()[:, :, :150])
    write_raster(directory / "tiles" / "east.TIF", make_image()[:, :, 120:], **make_offset_profile(left=120))
    return ExpectedResult(directory / "tiles")


@register_case
def write_truncated_tiff(directory):
    path = write_raster(directory / "a.tif", make_image())
    path.write_bytes(path.read_bytes()[:120_000])
    return ExpectedResult(path, error_substrings=("a.tif", "truncated"))


@register_case
def write_truncated_jpeg(directory):
    path = write_jpeg(directory).path
    path.write_bytes(path.read_bytes()[:20_000])
    return ExpectedResult(path, error_substrings=("a.jpg", "truncated"))


@register_case
def write_empty_file(directory):
    (directory / "a.tif").touch()
    return ExpectedResult(directory / "a.tif", error_substrings=("a.tif", "empty"))


@register_case
def write_non_raster_file(directory):
    (directory / "a.tif").write_text("<html>Not found</html>")
    return ExpectedResult(directory / "a.tif", error_substrings=("a.tif", "not a raster"))


@register_case
def write_path_with_special_characters(directory):
    return ExpectedResult(write_raster(directory / "Hérault 成都 [1]" / "_scène_ $& 一.TIF", make_image()))

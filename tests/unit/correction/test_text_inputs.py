"""Point tables and MMSegmentation logs, in the encodings and layouts of Windows editors and spreadsheets."""

import json

import geopandas
import pytest
import shapely
from affine import Affine

from gmb.correction.annotations import read_annotations
from gmb.errors import GmbError
from gmb.geo.scene import Scene
from gmb.storage.text_encoding import decode_text
from gmb.training.metrics_log import parse_mmseg_scalars
from tests.support.factories import make_image, write_raster

CLASSES = ("background", "végétation", "tree")
TABLE = "x,y,class\n593005.25,5746989.75,végétation\n"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with Scene(write_raster(tmp_path_factory.mktemp("scene") / "a.tif", make_image(64, 64))) as opened:
        yield opened


@pytest.fixture
def read_table(tmp_path, scene):
    def read(text, encoding="utf-8", classes=CLASSES):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return read_annotations(tmp_path / "a.csv", scene, classes)

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_point_table_is_read_in_windows_encodings(read_table, encoding):
    assert read_table(TABLE, encoding) == [(20, 10, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\r\nx;y;class\r\n593005,25;5746989,75;1\r\n",
        f'Survey of x y class, "2026\nx,y,\n,,\n{TABLE}',
        "X (m)|Y (m)|Class\n593 005.25|5 746 989.75|1.0|\n",
        'x;y;class;note\n593.005,25;5.746.989,75;1;"two\nlines"\n' + ";;;\n" * 1000,
        'x, y, class\n"593,005.25", "5,746,989.75", "1"\n',
        "x y class\n593005.25  5746989.75 1",
    ],
)
def test_point_table_is_read_in_spreadsheet_layouts(read_table, text):
    assert read_table(text) == [(20, 10, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + ",5746989.75,tree", "Row 2 .* x ''"),
        (TABLE + '1,2,"tree\n3,4,tree', "unclosed quote"),
        (TABLE + "593006,5746989", "no class"),
        (TABLE + "593006,5746989,trees", "'trees'"),
        (TABLE + "593006,5746989,1.5", r"'1\.5'"),
        ("x,y,class,Class\n593006,5746989,1,2", "2 columns called class"),
        ("x,y,class\n", "no points"),
        ("", "needs the columns"),
        (TABLE + "1,2,tree\n" * 512, "limit is 512"),
    ],
    ids=range(9),
)
def test_invalid_point_table_is_rejected(read_table, text, message):
    with pytest.raises(GmbError, match=message):
        read_table(text)


def test_huge_point_table_is_rejected_before_decoding(tmp_path, scene, monkeypatch):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(2**30)
    monkeypatch.delattr("gmb.correction.point_table.decode_text")
    with pytest.raises(GmbError, match="limit is 512"):
        read_annotations(tmp_path / "a.csv", scene, CLASSES)


def test_value_that_is_one_class_name_and_another_class_code_is_rejected(read_table):
    with pytest.raises(GmbError, match="more than one class"):
        read_table("x,y,class\n593006,5746989,1", classes=("1", "2"))


def test_western_longitude_is_found_on_a_scene_past_180_degrees(tmp_path):
    transform = Affine(1e-5, 0, 180 - 32e-5, 0, -1e-5, -16.8)
    (tmp_path / "a.csv").write_text("lon,lat,class\n179.999915° W,16.800055 S,tree", "utf-8")
    with Scene(write_raster(tmp_path / "a.tif", make_image(64, 64), crs="EPSG:4326", transform=transform)) as scene:
        assert read_annotations(tmp_path / "a.csv", scene, CLASSES) == [(5, 40, 2)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_mmsegmentation_log_is_read_in_windows_encodings(encoding):
    text = json.dumps({"loss": 0.5, "step": 1, "note": "é"}, ensure_ascii=False) + '\r\n\r\n{"loss": 0.\r\n\r\n'
    assert parse_mmseg_scalars(text.encode(encoding), "scalars.json") == [{"step": 1, "loss": 0.5}]


@pytest.mark.parametrize("layout", ["{}\r\n{}", "{}\r{}", "[\n{},\n{}\n]", "[{}, {}]"])
@pytest.mark.parametrize("indent", [None, 4])
def test_mmsegmentation_log_is_read_after_reformatting(layout, indent):
    records = [{"step": 1, "loss": 0.5}, {"step": 2, "mIoU": 71.4}]
    text = layout.format(*(json.dumps(record, indent=indent) for record in records))
    assert parse_mmseg_scalars(text.encode(), "scalars.json") == records


@pytest.mark.parametrize("name", ["°", "€", "树", "№", "–à", "ß€"])
def test_valid_utf8_is_never_decoded_as_cp1252(name):
    for text in (f"{name}/0.tif\n", f"x;y;class\n1,5;2;{name};;;\n", f'{{"name":"{name}"}}'):
        assert decode_text(text.encode(), "a.txt") == text


@pytest.mark.parametrize("target", ["a.dbf", "a.tif"])
def test_teach_does_not_overwrite_a_file_that_it_reads(cli, tmp_path, target):
    geopandas.GeoSeries([shapely.Point(4, 51)], crs=4326).to_file(tmp_path / "a.shp")
    scene_path = write_raster(tmp_path / "a.tif", make_image(64, 64))
    cli("teach", scene_path, tmp_path / "a.shp", "-o", tmp_path / target, "--overwrite", fails="is an input")


def test_invalid_log_line_is_named():
    with pytest.raises(GmbError, match="Line 3 of"):
        parse_mmseg_scalars(b'{"step": 1}\n\n{"step\n{"step": 3}', "scalars.json")

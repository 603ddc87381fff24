"""Vector files are read completely or rejected."""

import json
import math
import struct
import zipfile

import geopandas
import pandas as pd
import pyogrio.raw
import pytest
import shapely

from gmb.errors import VectorError
from gmb.geo.vector_io import list_vector_files, read_features, read_layer_fields, read_shapes
from gmb.geo.vector_sources import FeatureLimitError

RING = [[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]
NULL_RING = [[0, None], *RING[1:]]
FEATURE = {"type": "Feature", "properties": {"name": "a"}, "geometry": {"type": "Polygon", "coordinates": [RING]}}
NAME = "Cœur d’Agde"


def write_boxes(path, count=40, name="a", **options):
    boxes = [shapely.box(index, 0, index + 1, 1) for index in range(count)]
    features = geopandas.GeoDataFrame({"name": [name] * count}, geometry=boxes, crs=4326)
    if path.suffix == ".parquet":
        features.to_parquet(path)
    else:
        features.to_file(path, driver={".kml": "LIBKML"}.get(path.suffix), **options)
    return path


def write_geojson(path, *features, encoding="utf-8", **members):
    document = {"type": "FeatureCollection", "features": features, **members}
    path.write_text(json.dumps(document, ensure_ascii=False), encoding)
    return path


def write_kml(path, coordinates):
    polygon = f"<Polygon><outerBoundaryIs><LinearRing><coordinates>{coordinates}</coordinates></LinearRing>"
    placemark = f"<Placemark>{polygon}</outerBoundaryIs></Polygon></Placemark>"
    body = f"{placemark}<Folder><Folder>{placemark}</Folder></Folder>"
    path.write_text(f"<kml xmlns='http://www.opengis.net/kml/2.2'><Document>{body}</Document></kml>")
    return path


def zip_files(path):
    with zipfile.ZipFile(path.with_suffix(".zip"), "w") as archive:
        for file in list_vector_files(path):
            archive.write(file, f"data/{file.name}")
    return path.with_suffix(".zip")


def truncate(path, fraction=0.7):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * fraction)])


def test_list_vector_files_includes_only_the_shapefile_sidecars(tmp_path):
    path = write_boxes(tmp_path / "a.shp")
    (tmp_path / "a.csv").touch()
    assert {file.suffix for file in list_vector_files(path)} == {".shp", ".shx", ".dbf", ".prj", ".cpg"}


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("fraction", [0, 0.7])
@pytest.mark.parametrize("suffix", [".shp", ".shx", ".dbf"])
def test_truncated_shapefile_is_rejected(tmp_path, suffix, fraction, is_zipped):
    path = write_boxes(tmp_path / "a.shp")
    truncate(path.with_suffix(suffix), fraction)
    with pytest.raises(VectorError, match=rf"truncated: its \{suffix} file"):
        read_shapes(zip_files(path) if is_zipped else path)


def test_shapefile_with_another_files_table_is_rejected(tmp_path):
    path = write_boxes(tmp_path / "a.shp")
    write_boxes(tmp_path / "b.shp", 39).with_suffix(".dbf").replace(path.with_suffix(".dbf"))
    with pytest.raises(VectorError, match=r"40 shapes.*39 records"):
        read_shapes(path)


def test_shapefile_without_dbf_is_rejected(tmp_path):
    write_boxes(tmp_path / "a.shp").with_suffix(".dbf").unlink()
    with pytest.raises(VectorError, match=r"no \.dbf file"):
        read_shapes(tmp_path / "a.shp")


def test_truncated_prj_is_named(tmp_path):
    truncate(write_boxes(tmp_path / "a.shp").with_suffix(".prj"))
    with pytest.raises(VectorError, match=r"\.prj"):
        read_shapes(tmp_path / "a.shp")


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".geojsonl", ".kml", ".gml", ".fgb", ".parquet"])
def test_format_is_read_completely_and_rejected_when_truncated(tmp_path, suffix):
    path = write_boxes(tmp_path / f"a{suffix}")
    assert shapely.area(read_shapes(path).geometry.to_numpy()).sum() == 40
    truncate(path, 0.71)
    with pytest.raises(VectorError, match=r"truncated|corrupt"):
        read_shapes(path)


def test_flatgeobuf_truncated_between_features_is_rejected(tmp_path):
    path = write_boxes(tmp_path / "a.fgb", SPATIAL_INDEX="NO")
    path.write_bytes(path.read_bytes()[: write_boxes(tmp_path / "b.fgb", 39, SPATIAL_INDEX="NO").stat().st_size])
    with pytest.raises(VectorError, match=r"truncated|corrupt"):
        read_shapes(path)


def test_zip_with_a_changed_coordinate_is_rejected(tmp_path):
    path = zip_files(write_boxes(tmp_path / "a.shp"))
    path.write_bytes(path.read_bytes().replace(struct.pack("<d", 17), struct.pack("<d", 18)))
    with pytest.raises(VectorError, match="CRC"):
        read_shapes(path)


@pytest.mark.parametrize(
    ("encoding", "language_id", "code_page"),
    [("cp1252", 0x57, None), ("cp1252", 0x03, None), ("utf-8", 0x57, None), ("cp1252", 0, "ISO-8859-1")],
)
def test_shapefile_text_is_decoded(tmp_path, encoding, language_id, code_page):
    path = write_boxes(tmp_path / "a.shp", 1, NAME, encoding=encoding)
    path.with_suffix(".cpg").unlink()
    if code_page:
        path.with_suffix(".cpg").write_text(code_page)
    with path.with_suffix(".dbf").open("r+b") as table:
        table.seek(29)
        table.write(bytes([language_id]))
    assert read_shapes(path)["name"].tolist() == [NAME]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_geojson_is_read_in_windows_encodings(tmp_path, encoding):
    path = write_geojson(tmp_path / "a.geojson", FEATURE | {"properties": {"name": NAME}}, encoding=encoding)
    assert read_shapes(path)["name"].tolist() == [NAME]


@pytest.mark.parametrize(
    "feature",
    [
        FEATURE | {"type": "Featur"},
        FEATURE | {"type": "feature"},
        {"type": "Feature", "geometri": FEATURE["geometry"]},
        None,
        *(
            FEATURE | {"geometry": {"type": geometry_type, "coordinates": coordinates}}
            for geometry_type, coordinates in [
                ("Polygn", [RING]),
                ("Polygon", [NULL_RING]),
                ("Polygon", [RING, NULL_RING]),
                ("MultiPolygon", [[RING], [NULL_RING]]),
                ("Polygon", RING),
                ("Point", ["1", "2"]),
                ("Point", [math.nan, 2]),
                ("Point", None),
            ]
        ),
        FEATURE | {"geometry": {"type": "GeometryCollection", "geometries": [{"type": "Pont", "coordinates": [0, 0]}]}},
    ],
)
def test_invalid_geojson_feature_is_named(tmp_path, feature):
    with pytest.raises(VectorError, match="Feature 2 of"):
        read_shapes(write_geojson(tmp_path / "a.geojson", FEATURE, feature))


def test_geojson_properties_are_not_taken_for_geometry_or_dates(tmp_path):
    properties = {"type": "Point", "coordinates": "unknown", "name": "2020-01-02"}
    path = write_geojson(tmp_path / "a.geojson", FEATURE | {"properties": properties})
    assert read_shapes(path)["name"].tolist() == ["2020-01-02"]


def test_geojson_crs_link_is_rejected(tmp_path):
    path = write_geojson(tmp_path / "a.geojson", FEATURE, crs={"type": "link", "properties": {"href": "a.crs"}})
    with pytest.raises(VectorError, match="link"):
        read_shapes(path)


def test_feature_without_geometry_is_reported(tmp_path, caplog):
    read_features(write_geojson(tmp_path / "a.geojson", FEATURE, FEATURE | {"geometry": None}), "EPSG:4326")
    assert "skipped: 2." in caplog.text


def test_nested_kml_folders_are_read(tmp_path):
    assert len(read_shapes(write_kml(tmp_path / "a.kml", "\n 0, 0, 0 1,0,0\n1,1,0 0,0,0 "))) == 2


@pytest.mark.parametrize("coordinates", ["0,0 1,x 1,1 0,0", "0,5,0,5 1,5,0,5 1,5,1,5 0,5,0,5"])
def test_invalid_kml_coordinates_are_rejected(tmp_path, coordinates):
    with pytest.raises(VectorError, match="Placemark 1"):
        read_shapes(write_kml(tmp_path / "a.kml", coordinates))


@pytest.mark.parametrize("prefix", [b"", struct.pack("<BII", 1, 12, 1)], ids=["CurvePolygon", "MultiSurface"])
def test_circle_has_its_area(tmp_path, prefix):
    circle = struct.pack("<BII", 1, 10, 1) + struct.pack("<BII6d", 1, 8, 3, -10, 0, 10, 0, -10, 0)
    records = pd.Series([prefix + circle]).to_numpy()
    pyogrio.raw.write(tmp_path / "a.gpkg", records, [], [], geometry_type="Unknown", crs="EPSG:32631")
    assert read_shapes(tmp_path / "a.gpkg").area.sum() == pytest.approx(100 * math.pi, rel=1e-4)


def test_nested_collection_is_reduced_to_its_polygons(tmp_path):
    boxes = shapely.MultiPolygon([shapely.box(0, 0, 1, 1), shapely.box(2, 0, 3, 1)])
    collection = shapely.GeometryCollection([shapely.Point(5, 5), shapely.GeometryCollection([boxes])])
    geopandas.GeoSeries([collection], crs=4326).to_file(tmp_path / "a.gpkg")
    assert read_features(tmp_path / "a.gpkg", "EPSG:4326")[0].tolist() == [boxes]


def test_geoparquet_fields_are_listed(tmp_path):
    assert read_layer_fields(write_boxes(tmp_path / "a.parquet")) == {None: ["name"]}


def test_plain_parquet_is_named(tmp_path):
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(VectorError, match="not GeoParquet"):
        read_shapes(tmp_path / "a.parquet")


@pytest.mark.parametrize("suffix", [".shp", ".gpkg", ".geojson", ".kml", ".parquet"])
def test_feature_limit_is_applied_before_loading(tmp_path, monkeypatch, suffix):
    path = write_boxes(tmp_path / f"a{suffix}")
    assert len(read_shapes(path, feature_limit=40)) == 40
    monkeypatch.delattr("pyogrio.read_dataframe")
    monkeypatch.delattr("geopandas.read_parquet")
    with pytest.raises(FeatureLimitError, match="limit is 39"):
        read_shapes(path, feature_limit=39)

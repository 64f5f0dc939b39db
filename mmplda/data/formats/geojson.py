"""GeoJSON features as labels: in map coordinates for a GeoTIFF, and else in pixels."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from mmplda.data.formats.class_table import ClassTable
from mmplda.data.formats.coco import read_json
from mmplda.data.formats.outlines import get_line_width, trace_line
from mmplda.data.formats.record import (
    ImageAnnotations,
    ObjectAnnotation,
    get_polygon_bounds,
    parse_category_name,
    wrap_parse_errors,
)
from mmplda.data.inventory.tables import format_cell
from mmplda.data.pixels.rasters import open_raster, read_georeference
from mmplda.data.validation_report import report_warning
from mmplda.errors import UserError

_CLASS_PROPERTIES = ("class", "classname", "classification", "label", "category", "classid")
_LONGITUDE_LATITUDE = "OGC:CRS84"


def _get_features(content: Any) -> list[dict]:
    """Returns the features that have a geometry. QuPath writes them as a bare list."""
    if isinstance(content, dict):
        content = [content] if content.get("type") == "Feature" else content["features"]
    if not isinstance(content, list):
        raise TypeError("'features' is not a list")
    return [feature for feature in content if feature["geometry"]]


def _get_property(feature: dict, key: str) -> str:
    value = (feature.get("properties") or {}).get(key)
    return format_cell(value.get("name") if isinstance(value, dict) else value)


def _find_class_property(features: Sequence[dict], table: ClassTable) -> str | None:
    """Returns the property that holds the classes of ``table`` or else has a usual name."""
    keys = dict.fromkeys(key for feature in features for key in feature.get("properties") or ())
    spellings = {"".join(filter(str.isalpha, key)).lower(): key for key in keys}
    usual_keys = [spellings[name] for name in _CLASS_PROPERTIES if name in spellings]
    for key in (*usual_keys, *keys):
        values = {_get_property(feature, key) for feature in features} - {""}
        is_numeric = all(map(str.isdecimal, values))  # such as a feature's id
        if (key in usual_keys or not is_numeric) and any(table.find(v) is not None for v in values):
            return key
    return next(iter(usual_keys), None)


def _get_categories(features: Sequence[dict], table: ClassTable, has_background: bool) -> list[str]:
    if key := _find_class_property(features, table):
        names = [_get_property(feature, key) for feature in features]
        if "" in names:
            raise UserError(f"has no {key!r} in {names.count(''):,} of its features")
        return list(map(parse_category_name, names))
    if not (name := table.get_only_object_class(has_background)) and features:
        raise UserError(f"has no property whose values are among the classes {table.classes[:20]}")
    return [str(name)] * len(features)


def _trace_polygon(polygon: shapely.Polygon) -> list[float]:
    """Returns one ring, which visits each hole and returns along the same line."""
    exterior = np.asarray(polygon.exterior.coords)
    holes = (part for ring in polygon.interiors for part in (np.asarray(ring.coords), exterior[:1]))
    return np.concatenate([exterior, *holes]).ravel().tolist()


def _trace_geometry(geometry: shapely.Geometry, line_width: float) -> Iterator[list[float]]:
    for part in shapely.get_parts(shapely.get_parts(geometry)):
        if isinstance(part, shapely.Polygon) and not part.is_empty:
            yield _trace_polygon(part)
        elif isinstance(part, shapely.LineString) and not part.is_empty:
            yield from trace_line(np.asarray(part.coords), line_width)


def _read_footprint(image: Path, georeference: dict) -> tuple[shapely.Polygon, np.ndarray, Any]:
    """Returns an image's outline on the map, its 3×3 pixel-to-map matrix, and its shape."""
    if "transform" not in georeference:
        raise UserError(f"{image} has control points and no transform. Warp it, as by gdalwarp.")
    with open_raster(image) as raster:
        height, width = raster.shape
    matrix = np.reshape(tuple(georeference["transform"]), (3, 3))
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]])
    return shapely.Polygon(corners @ matrix[:2, :2].T + matrix[:2, 2]), matrix, (height, width)


class FeatureFile:
    """One GeoJSON file, which may label several images.

    Args:
        table: The run's classes. If there is one kind of object, no property needs to name it.
        is_segmentation: Whether one of the classes is the background.
    """

    def __init__(self, path: Path, table: ClassTable, is_segmentation: bool) -> None:
        self.path, content = path, read_json(path)
        with wrap_parse_errors(path, shapely.errors.ShapelyError):
            features = _get_features(content)
            self.categories = _get_categories(features, table, is_segmentation)
            geometries = [shapely.geometry.shape(feature["geometry"]) for feature in features]
            self._geometries = shapely.force_2d(np.array(geometries, object))
            if not np.isfinite(shapely.get_coordinates(self._geometries)).all():
                raise ValueError("a coordinate is not a number")
            crs_member = content.get("crs") if isinstance(content, dict) else None
            self._crs = str(crs_member["properties"]["name"]) if crs_member else None
        self._trees: dict[Any, shapely.STRtree] = {}

    def _parse_crs(self, image_crs: Any) -> Any:
        from rasterio.crs import CRS

        if self._crs is None:  # the standard has only degrees, but tools write the raster's units
            is_in_degrees = (np.abs(shapely.get_coordinates(self._geometries)) <= (180, 90)).all()
            return CRS.from_string(_LONGITUDE_LATITUDE) if is_in_degrees else image_crs
        # Only an authority's code: GDAL would open any other text as a path or a URL.
        code = self._crs.replace("/", ":").rpartition(":")[2]
        if code.upper() == "CRS84":
            return CRS.from_string(_LONGITUDE_LATITUDE)
        try:
            return CRS.from_authority("ESRI" if "ESRI" in self._crs else "EPSG", int(code))
        except ValueError as error:
            raise UserError(f"{self.path} has the unknown crs {self._crs!r}.") from error

    def _get_tree(self, crs: Any) -> shapely.STRtree:
        """Returns an index of the geometries in the coordinate system ``crs``."""
        from rasterio.warp import transform

        if crs not in self._trees:
            geometries = self._geometries
            if crs and len(geometries) and (source := self._parse_crs(crs)) != crs:
                try:
                    geometries = shapely.transform(
                        geometries, lambda points: np.transpose(transform(source, crs, *points.T))
                    )
                except Exception as error:  # GDAL's errors have no public base class
                    raise UserError(f"{self.path}: its coordinates are not in {source}.") from error
            self._trees[crs] = shapely.STRtree(geometries)
        return self._trees[crs]

    def covers(self, image: Path) -> bool:
        """Returns whether the georeferenced ``image`` touches the extent of all features."""
        georeference = read_georeference(image) or {}
        extent = shapely.box(*shapely.total_bounds(self._get_tree(georeference["crs"]).geometries))
        return extent.intersects(_read_footprint(image, georeference)[0])

    def _clip_to_image(self, image: Path, georeference: dict) -> tuple[np.ndarray, np.ndarray, Any]:
        """Returns the indices and pixel geometries of the features in ``image``, and its shape."""
        footprint, matrix, shape = _read_footprint(image, georeference)
        tree, inverse = self._get_tree(georeference["crs"]), np.linalg.inv(matrix[:2, :2])
        indices = np.sort(tree.query(footprint, "intersects"))
        in_pixels = shapely.transform(
            tree.geometries[indices], lambda points: ((points - matrix[:2, 2]) @ inverse.T).round(3)
        )
        return indices, shapely.clip_by_rect(in_pixels, 0, 0, shape[1], shape[0]), shape

    def draw(self, image: Path, is_paired: bool) -> ImageAnnotations:
        """Returns the features that lie in ``image``, in its pixels.

        ``is_paired`` means that the file labels only this image, so some feature must intersect it.
        """
        indices, geometries, shape = np.arange(len(self._geometries)), self._geometries, None
        if georeference := read_georeference(image):
            indices, geometries, shape = self._clip_to_image(image, georeference)
            if is_paired and len(self._geometries) and not len(indices):
                crs = georeference["crs"]
                raise UserError(f"{self.path}: no feature lies in {image} (in {crs}).")
        elif self._crs or not is_paired:
            raise UserError(f"{image} has no georeference, so {self.path} cannot be placed on it.")
        annotations, line_width = ImageAnnotations(is_upright=True), get_line_width(shape)
        if (shapely.get_dimensions(geometries) == 1).any():
            report_warning(f"Lines are drawn {line_width} pixels wide.")
        for index, geometry in zip(indices, geometries, strict=True):
            outline = list(_trace_geometry(geometry, line_width)) or None
            corners = get_polygon_bounds(outline) if outline else (0, 0, 0, 0)
            annotations.shapes.append(ObjectAnnotation(self.categories[index], corners, outline))
        return annotations

"""Writes predicted polygons as GeoJSON."""

import json
from collections.abc import Iterable
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from mmplda.data.pixels.rasters import to_map_coordinates
from mmplda.data.writing import write_file

_BATCH_SIZE = 10_000  # polygons
_MAX_EDGE_LENGTH = 256  # pixels: reprojection bends a straight edge
_DECIMALS = 9  # of a degree, which is 0.1 mm


def _project_polygons(polygons: list[Any], georeference: dict) -> list[dict]:
    """Returns the GeoJSON geometries of Shapely's polygons, which are in pixel coordinates."""
    import shapely
    from rasterio.warp import transform_geom
    from shapely.geometry import mapping, shape

    to_map = partial(to_map_coordinates, georeference=georeference)
    projected = shapely.transform(shapely.segmentize(polygons, _MAX_EDGE_LENGTH), to_map)
    crs = georeference.get("crs")
    if crs and (crs.is_projected or crs.is_geographic):
        geometries = transform_geom(crs, "EPSG:4326", list(projected), precision=_DECIMALS)
        projected = list(map(shape, geometries))
    return list(map(mapping, shapely.orient_polygons(projected)))


def write_polygons(path: Path, polygons: Iterable[tuple[Any, dict]], georeference: dict) -> None:
    """Writes WGS 84 features, or map coordinates if the CRS is neither projected nor geographic.

    ``polygons`` pairs each Shapely polygon, in (column, row) coordinates, with its properties.
    ``georeference`` is the image's, from ``read_georeference``.
    """
    lines = []
    for batch in batched(polygons, _BATCH_SIZE):
        geometries = _project_polygons([polygon for polygon, _ in batch], georeference)
        lines += [
            json.dumps({"type": "Feature", "properties": properties, "geometry": geometry})
            for geometry, (_, properties) in zip(geometries, batch, strict=True)
        ]
    features = ",\n".join(lines)
    write_file(path, f'{{"type": "FeatureCollection", "features": [\n{features}\n]}}\n')

"""Pascal VOC's XML, as LabelImg, CVAT and Roboflow write it."""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree
from globox import BoundingBox
from globox.errors import ParsingError

from mmplda.data.formats.record import (
    ImageAnnotations,
    ObjectAnnotation,
    get_rotated_bounds,
    parse_category_name,
    parse_floats,
    parse_image_shape,
    wrap_parse_errors,
)
from mmplda.errors import UserError


def _parse_object(node: Element) -> ObjectAnnotation:
    try:
        box = BoundingBox.from_xml(node)
    except (ValueError, AssertionError, ParsingError) as error:
        requirements = "a name, and a bndbox with xmin ≤ xmax and ymin ≤ ymax"
        raise UserError(f"has an object that lacks {requirements}") from error
    parse_floats(box.ltrb)
    (degrees,) = parse_floats([node.findtext("attributes/attribute[name='rotation']/value") or 0])
    is_difficult = (node.findtext("difficult") or "").strip().lower() in ("1", "true")
    corners = get_rotated_bounds(box.ltrb, degrees)
    return ObjectAnnotation(parse_category_name(box.label), corners, is_ignored=is_difficult)


def read_voc(path: Path) -> ImageAnnotations:
    with wrap_parse_errors(path, ParseError, OSError):
        try:
            root: Any = ElementTree.parse(path).getroot()
        except DefusedXmlException as error:
            raise UserError("defines XML entities, which are not allowed") from error
        for node in root.iter():
            node.tag = node.tag.rpartition("}")[2]  # without any namespace
        if root.tag != "annotation":
            raise UserError(f"is not a VOC file: it holds <{root.tag}>, not <annotation>")
        sides = (root.findtext(f"size/{side}", "").strip() for side in ("height", "width"))
        objects = [_parse_object(node) for node in root.iter("object")]
        return ImageAnnotations(objects, parse_image_shape(*sides))

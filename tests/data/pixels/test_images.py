import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from helpers import save_image
from mmplda.data.pixels.images import read_image
from mmplda.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
GREY = RGB[..., 0]


@pytest.mark.parametrize(
    ("name", "pixels", "expected", "options"),
    [
        ("a.bmp", RGB, RGB, {}),
        ("a.webp", RGB, RGB, {"lossless": True}),
        ("alpha.png", np.dstack([RGB, GREY]), RGB, {}),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB, {}),
        ("grey.png", GREY, np.dstack([GREY] * 3), {}),
        ("lzw.tif", RGB, RGB, {"compression": "tiff_lzw"}),
        ("alpha.tif", np.dstack([RGB, GREY]), RGB, {}),
        ("png.tif", RGB, RGB, {"format": "PNG"}),
        ("a.ppm", RGB, RGB, {}),
        ("a.jp2", RGB, RGB, {}),
        ("a.gif", GREY, np.dstack([GREY] * 3), {}),
    ],
)
def test_lossless_formats_decode_to_rgb(name, pixels, expected, options, tmp_path):
    np.testing.assert_array_equal(
        read_image(save_image(tmp_path / name, pixels, **options)), expected
    )


@pytest.mark.parametrize("suffix", ["jfif", "avif", "heic"])
def test_lossy_formats_decode_to_rgb(suffix, tmp_path):
    pixels, path = np.full((32, 48, 3), (200, 90, 30), np.uint8), tmp_path / f"a.{suffix}"
    if suffix == "heic":  # the writer's package stays out of this process, as for users
        pytest.importorskip("pi_heif", reason="it has no current build for Python 3.15")
        code = "from PIL import Image; import pillow_heif as heif, sys; "
        code += "heif.from_pillow(Image.new('RGB', (48, 32), (200, 90, 30))).save(sys.argv[1])"
        subprocess.run([sys.executable, "-c", code, path], check=True)
    else:
        save_image(path, pixels)
    np.testing.assert_allclose(read_image(path), pixels, atol=4)


def test_heic_error_names_the_missing_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(UserError, match=r"need pi-heif, which has no build for Python 3\.15"):
        read_image(tmp_path / "a.heic")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(tmp_path / f"a.{suffix}", RGB, exif=exif)
    np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(Image.open(path)))


STROKE_ALPHA = np.zeros((20, 30), np.uint8)
STROKE_ALPHA[5:9], STROKE_ALPHA[9] = 255, 100


@pytest.mark.parametrize(
    ("name", "mode", "stroke", "background"),
    [
        ("a.png", "RGBA", "black", "white"),
        ("a.png", "LA", "black", "white"),
        ("a.png", "P", "black", "white"),
        ("a.png", "RGBA", "white", "black"),
        ("a.webp", "RGBA", "red", "white"),
        ("a.tif", "RGBA", "black", "white"),
        ("a.tif", "LA", "white", "black"),
    ],
)
def test_a_drawing_in_alpha_is_composited(name, mode, stroke, background, tmp_path):
    drawing = Image.new("RGBA", (30, 20), stroke)
    drawing.putalpha(Image.fromarray(STROKE_ALPHA))
    expected = Image.alpha_composite(Image.new("RGBA", (30, 20), background), drawing)
    path = save_image(tmp_path / name, drawing.convert(mode), lossless=True)
    np.testing.assert_allclose(read_image(path), expected.convert("RGB"), atol=1)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("rgb", [RGB, RGB * (STROKE_ALPHA > 0)[..., None]], ids=["whole", "cutout"])
def test_a_photograph_under_alpha_is_unchanged(rgb, suffix, tmp_path):
    path = save_image(tmp_path / f"a.{suffix}", np.dstack([rgb, STROKE_ALPHA]))
    np.testing.assert_array_equal(read_image(path), rgb)


def set_header_size(side, png):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda png: png[:900], "truncated"),
        (lambda png: b"<html>", "not an image"),
        (lambda png: set_header_size(13_000, png), "limit"),
        (lambda png: set_header_size(100_000, png), "limit"),
    ],
)
def test_corrupt_file_error_names_path_and_cause(corrupt, message, tmp_path):
    path = save_image(tmp_path / "bad.png", RGB)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UserError, match=rf"bad\.png.*{message}"):
        read_image(path)

"""Resizes images, arranges them in captioned grids, and styles and encodes plots."""

import io
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

Cell = tuple[str, np.ndarray] | None
OVERLAY_SIDE = 5000  # pixels: the overlay of a longer image is downscaled
_STYLE: Any = {
    "text.parse_math": False,  # a '$' in a user's name stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}


def find_caption_font() -> str:
    """Returns the path of Matplotlib's font, which covers far more scripts than Pillow's."""
    return font_manager.findfont("DejaVu Sans")


def resize_by_factor(
    pixels: np.ndarray, zoom: float, resampling: Image.Resampling = Image.Resampling.BICUBIC
) -> np.ndarray:
    """Returns H×W×3 bytes resized by ``zoom``. Each side keeps at least one pixel."""
    width, height = (max(round(zoom * side), 1) for side in pixels.shape[1::-1])
    return np.array(Image.fromarray(pixels).resize((width, height), resampling))


def render_figure(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3].copy()


def draw_grid(rows: Sequence[Sequence[Cell]], metainfo: dict | None = None) -> np.ndarray:
    """Returns an RGB grid of captioned images, above any palette's legend. Grey spans 0 to 1."""
    height, width = next(cell[1].shape[:2] for cell in rows[0] if cell)
    columns, palette = len(rows[0]), (metainfo or {}).get("palette", [])[:40]
    legend_columns = 2 * columns
    legend_height = 0.25 * math.ceil(len(palette) / legend_columns) + 0.2
    row_height = 3 * min(height / width, 2) + 0.3
    figure = Figure((3 * columns, row_height * len(rows) + legend_height), layout="constrained")
    for axes_row, row in zip(figure.subplots(len(rows), columns, squeeze=False), rows, strict=True):
        for axes, cell in zip(axes_row, row, strict=True):
            axes.set_axis_off()
            if cell:
                axes.set_title(cell[0], fontsize=10, parse_math=False)
                axes.imshow(cell[1], cmap="gray", vmin=0, vmax=1, interpolation="antialiased")
    if metainfo and palette:
        handles = [Patch(color=np.divide(colour, 255)) for colour in palette]
        names, location = metainfo["classes"][: len(palette)], cast(Any, "outside lower center")
        legend = figure.legend(handles, names, loc=location, ncols=legend_columns, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a '$' in a class name stays text
    return render_figure(figure)


def use_plot_style() -> AbstractContextManager:
    return matplotlib.rc_context(_STYLE)


def create_subplots(
    rows: int, columns: int, width: float = 4.5, height: float = 3.2
) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def encode_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()

"""The model of the Python API."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched, chain
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

import numpy as np
from mmengine.registry import DefaultScope
from PIL import Image

from mmplda.config.checks import check_value
from mmplda.core.randomness import preserve_rng_states
from mmplda.data.entries import describe_images, find_unlabelled, resolve_value_range
from mmplda.data.formats.label_values import Ignore, Palette
from mmplda.data.formats.layout_flags import PathNames, parse_label_flags
from mmplda.data.pixels.images import examine_image, extract_bands
from mmplda.data.pixels.values import HIGH_BYTE, PixelValues
from mmplda.data.pixels.videos import Timeline, is_video, read_frames, read_timeline
from mmplda.data.validation_report import report_warning
from mmplda.data.windows import WINDOW_SIZE, get_resize_factor, is_too_large
from mmplda.errors import UserError
from mmplda.inference.export import export_model
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.onnx_export import OnnxOptions, Precision
from mmplda.inference.predictions import open_prediction_writer, remove_nodata
from mmplda.inference.spec import Prediction
from mmplda.openmmlab.console_log import create_default_logger
from mmplda.progress import track
from mmplda.ranges import Fraction, Size
from mmplda.runs.outputs import ARCHIVE_DIRECTORY


@contextmanager
def wrap_api_call(scope: str | None = None) -> Iterator[None]:
    """Restores the random generators and mmengine's scope. Raises OSError as ``UserError``."""
    current = DefaultScope.get_current_instance()
    create_default_logger()
    scope = scope or (current and current.scope_name)
    try:
        with preserve_rng_states(), DefaultScope.overwrite_default_scope(scope):
            yield
    except OSError as error:
        raise UserError(str(error)) from error


PathName = str | PathLike[str]

_FRAME_BATCH_SIZE = 16


def _build_entry(image: Any, values: PixelValues) -> dict:
    """Returns an image's entry. An H×W or H×W×bands array is converted as a file would be."""
    if isinstance(image, str | PathLike):
        if is_video(path := Path(image)):
            raise UserError(f"{path} is a video. predict_files takes those.")
        return {"name": "image", "img_path": str(path), **examine_image(path, values)}
    is_numeric = isinstance(image, np.ndarray) and image.dtype.kind in "uif"
    if isinstance(image, Image.Image):
        pixels = extract_bands(image, values, "The image")
    elif is_numeric and image.ndim in (2, 3) and image.size:
        pixels = np.atleast_3d(image)
        if pixels.dtype != np.uint8 and values.value_range in ("auto", HIGH_BYTE):
            raise UserError(
                f"The array holds {image.dtype}, but the model has no value range for it. "
                "Give H×W×3 uint8 RGB, or load the model with value_range=(low, high)."
            )
        pixels = pixels[..., values.pick(pixels.shape[2], "The array")]
    else:
        kind = f"{image.shape} {image.dtype}" if hasattr(image, "dtype") else type(image).__name__
        raise UserError(f"An image is a path, a PIL image or an H×W×3 RGB array, not {kind}.")
    entry = {"name": "image", "img_path": "image", "shape": pixels.shape[:2]}
    return {**entry, "rgb": values.to_bytes(pixels)}


def _fit_value_range(values: PixelValues, entries: list[dict]) -> PixelValues:
    """Returns ``values``, with the entries' range if the model was trained on 8-bit images."""
    fitted = resolve_value_range(values, entries)
    if fitted != values:
        value_range = "{:g} to {:g}".format(*fitted.value_range)
        report_warning(f"The model has no value range. Using these images' range, {value_range}.")
    return fitted


def _filter_boxes(entry: dict, result: Prediction, min_score: float) -> tuple[dict, Prediction]:
    kept = result.scores >= min_score
    metadata = {key: value for key, value in entry.items() if key != "rgb"}
    return metadata, Prediction(result.labels[kept], result.scores[kept], result.boxes[kept])


def _read_video_entries(name: str, root: Path, file: str, timeline: Timeline) -> Iterator[dict]:
    """Yields an entry for each frame of a video."""
    shared = {"video": name, "file_name": file, "img_path": str(root / file), "rate": timeline.rate}
    for index, rgb in read_frames(root / file):
        frame = {"time": timeline.get_time(index), "name": f"{name}/{index:06d}", "frame": index}
        yield {**shared, **frame, "rgb": rgb, "shape": rgb.shape[:2]}


class Model:
    """A trained model, as returned by ``mmplda.load``.

    Attributes:
        task: ``seg``, ``det`` or ``cls``.
        classes: The class names, in index order.
    """

    def __init__(self, trained: InferenceModel) -> None:
        self._trained, self._scope = trained, trained.cfg.default_scope
        self.task: str = trained.network.task.name
        self.classes: list[str] = list(trained.classes)

    def predict(
        self, image: PathName | Image.Image | np.ndarray, *, windows: bool | None = None
    ) -> Prediction:
        """Predicts one image.

        Args:
            image: A path, a PIL image, an H×W×3 uint8 RGB array, or a raw array like the run's
                high-bit-depth or multi-band images.
            windows: Whether to use sliding windows. None uses them for a large image.

        Returns:
            The labels, and any scores and boxes, at the image's size.

        Example:
            >>> labels = mmplda.load("run").predict("dusk/0.png").labels
        """
        with wrap_api_call(self._scope):
            trained, writer = self._trained, self._trained.spec.writer
            entries = [_build_entry(image, trained.pixel_values)]
            values = _fit_value_range(trained.pixel_values, entries)
            ((entry, sample),) = trained.predict_samples(entries, windows, values)
            prediction = writer.read(sample)
        return remove_nodata(writer, entry, prediction, len(self.classes))

    def predict_files(
        self,
        images: PathName,
        out: PathName,
        *,
        windows: bool | None = None,
        labels: Sequence[Literal["coco", "yolo"]] = (),
        min_score: float = 0.5,
    ) -> int:
        """Writes the outputs of ``mmplda predict``.

        Args:
            images, out: The input file or directory, and the output directory.
            windows: As in ``predict``.
            labels, min_score: Also write boxes that score at least ``min_score`` in these formats.

        Returns:
            The number of images, video frames and slices.

        Example:
            >>> model.predict_files("fog/images", "predictions", labels=["coco"])
        """
        check_value(labels, Sequence[Literal["coco", "yolo"]], "--labels")
        check_value(min_score, Fraction, "--min-score")
        trained, metainfo = self._trained, self._trained.meta["dataset_meta"]
        writer, write_labels = trained.spec.writer, trained.spec.write_labels
        if labels and not write_labels:
            raise UserError("--labels is for detection.")
        detections: list[tuple[dict, Prediction]] = []
        finalise = partial(write_labels, detections, labels, metainfo) if write_labels else None
        with wrap_api_call(self._scope):
            outputs = [Path(out, name) for name in ("labels", "overlays", ARCHIVE_DIRECTORY)]
            root, files = find_unlabelled(Path(images), self.task == "cls", outputs)
            videos = {name: file for name, file in files.items() if is_video(Path(file))}
            stills = {name: file for name, file in files.items() if name not in videos}
            entries = describe_images(root, stills, trained.pixel_values)
            values = _fit_value_range(trained.pixel_values, entries)
            timelines = {name: read_timeline(root / file) for name, file in videos.items()}
            total = len(entries) + sum(len(timeline.times) for timeline in timelines.values())
            frames = (_read_video_entries(n, root, videos[n], timelines[n]) for n in videos)
            batches = chain([entries], *(batched(video, _FRAME_BATCH_SIZE) for video in frames))
            results = (trained.predict_samples(list(batch), windows, values) for batch in batches)
            arguments, count = (writer, trained.network.student, metainfo, files), 0
            with open_prediction_writer(*arguments, Path(out), None, True, finalise) as add:
                for entry, sample in track(chain.from_iterable(results), "Predicting", total):
                    add(entry, prediction := writer.read(sample))
                    count += 1
                    if labels:
                        prediction = remove_nodata(writer, entry, prediction, len(self.classes))
                        detections.append(_filter_boxes(entry, prediction, min_score))
        return count

    def evaluate(
        self,
        val: PathName | None = None,
        *,
        tta: bool = False,
        ignore: Ignore | None = None,
        palette: Palette | None = None,
        label_dir: PathNames | None = None,
        image_suffix: str | None = None,
        label_suffix: str | None = None,
    ) -> dict[str, Any]:
        """Scores the model on labelled images.

        Args:
            val: A labelled directory. None uses the run's validation set.
            tta: Whether to average over scales and horizontal flips.
            ignore, palette: Override the run's settings for reading label maps.
            label_dir, image_suffix, label_suffix: The layout of ``val``, if it is not detected.

        Returns:
            A dictionary with the content of ``results.json``.

        Example:
            >>> score = model.evaluate("dusk_val")["value"]
        """
        with wrap_api_call(self._scope):
            layout_flags = label_dir, image_suffix, label_suffix
            settings = parse_label_flags(self.task, val, ignore, palette, *layout_flags)
            root = None if val is None else fspath(val)
            loader = self._trained.build_test_loader(root, settings, tta)
            return self._trained.score(loader)[0]

    def export(
        self,
        out: PathName,
        *,
        onnx: bool = False,
        image_size: Sequence[int] | None = None,
        precision: Precision = "fp32",
        images: PathName | None = None,
        native: bool = False,
    ) -> list[Path]:
        """Writes ``config.py`` and ``model.pth`` for the OpenMMLab frameworks.

        Args:
            out: The output directory.
            onnx, image_size: Also write ``model.onnx``, for images of this (width, height).
            precision: Of that graph: ``fp32``, ``fp16`` or ``int8``.
            images: To calibrate and measure the graph on. None takes the run's target.
            native: Also write the files that the model's own library loads.

        Returns:
            The paths of the written files.

        Example:
            >>> model.export("exported", onnx=True, precision="int8")
        """
        check_value(image_size, Size | None, "--image-size")
        check_value(precision, Precision, "--precision")
        flags = {"--image-size": image_size, "--precision": precision != "fp32", "--images": images}
        if not onnx and (flag := next(filter(flags.get, flags), None)):
            raise UserError(f"{flag} goes with --onnx.")
        scale, shape = self._trained.scale, self._trained.meta["image_shape"]
        if image_size:
            shape = image_size[::-1]
        elif is_too_large(shape, scale):
            window_side = math.ceil(WINDOW_SIZE / get_resize_factor(shape, scale))
            shape = [min(side, window_side) for side in shape]
        with wrap_api_call(self._scope):
            options = OnnxOptions(shape, precision, fspath(images) if images else None)
            return export_model(self._trained, Path(out), options if onnx else None, native)

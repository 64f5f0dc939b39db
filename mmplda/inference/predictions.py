"""Writes prediction files and overlay images."""

import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from torch import nn

from mmplda.data.loading import count_workers
from mmplda.data.pixels.images import read_nodata_mask
from mmplda.data.pixels.videos import open_video_writer
from mmplda.data.windows import load_rgb_image
from mmplda.data.writing import write_csv, write_image, write_json
from mmplda.inference.label_volumes import get_slice_record, write_label_volumes
from mmplda.inference.spec import Prediction, Writer
from mmplda.runs.outputs import OutputKind, stage_output

_CLASSES = "predicted_classes.json"
_PATTERNS = ("labels/**/*.png", "overlays/**/*.jpg", "predictions.json", "predictions.csv")
_PREDICTIONS = OutputKind("predictions", (*_PATTERNS, _CLASSES), (_CLASSES, b"["))
_INDEX_COLUMNS = {"frame": "frame", "slice_index": "slice"}  # by the key of an entry
_LARGE_IMAGE_PIXELS = 20_000_000  # a larger image is written before the next one is predicted


def _compute_weights_checksum(student: nn.Module) -> str:
    """Returns a checksum of the bytes of the state dict, whatever its dtypes."""
    tensors = (tensor.cpu().flatten().view(torch.uint8) for tensor in student.state_dict().values())
    checksums = [zlib.crc32(tensor.numpy().data) for tensor in tensors]
    return f"{zlib.crc32(repr(checksums).encode()):08x}"


def remove_nodata(writer: Writer, entry: dict, result: Prediction, class_count: int) -> Prediction:
    """Returns the prediction without what lies on the image's nodata pixels."""
    if not entry.get("has_nodata"):
        return result
    mask = read_nodata_mask(Path(entry["img_path"]), entry["pixel_values"])
    return writer.mask_nodata(result, mask, class_count)


class _VideoWriter(ExitStack):
    """Keeps the overlay video of the current frames open."""

    def __init__(self, directory: Path | None) -> None:
        super().__init__()
        self.directory, self.name = directory, None

    def add(self, frame: tuple[dict, np.ndarray] | None) -> None:
        if frame and self.directory:
            entry, overlay = frame
            if entry["video"] != self.name:
                self.close()
                self.name, path = entry["video"], self.directory / f"{entry['video']}.mp4"
                self._write = self.enter_context(open_video_writer(path, entry["rate"]))
            self._write(overlay, entry["time"])


def _gather_shards(shard: dict) -> dict:
    """Returns the union of all processes' dictionaries."""
    return {key: value for part in all_gather_object(shard) for key, value in part.items()}


@contextmanager
def open_prediction_writer(
    writer: Writer,
    student: nn.Module,
    metainfo: dict,
    names: Iterable[str],
    out: Path | None,
    show_dir: Path | None,
    overlays: bool,
    finalise: Callable[[Path], None] | None = None,
) -> Iterator[Callable[[dict, Prediction], None]]:
    """Yields a callback that writes an entry's prediction. Each process passes its shard.

    A video's frames must arrive in order, as entries with ``video`` (the name), ``rate`` and
    ``time``. The label maps of slices are also joined into volumes.

    ``names`` lists the images and videos. ``out`` receives the predictions and, with ``overlays``,
    the overlays; ``show_dir`` receives only overlays. ``finalise`` adds files to ``out`` last.
    """
    names = list(names)
    # One model's label maps accumulate over several calls. A table covers only the last call.
    origin = _compute_weights_checksum(student) if names and not writer.TABLE_FILE_NAME else None
    directories: list[Path | None] = [None, None]
    with ExitStack() as stack:
        if out and is_main_process():
            templates = ("labels/{}.png", "overlays/{}.jpg", "overlays/{}.mp4")
            files = [template.format(name) for name in names for template in templates]
            directories[0] = stack.enter_context(stage_output(out, _PREDICTIONS, files, origin))
        if show_dir and is_main_process():
            kind, files = OutputKind("overlays"), [f"{name}.jpg" for name in names]
            directories[1] = stack.enter_context(stage_output(show_dir, kind, files, origin))
        broadcast_object_list(directories)
        out, show_dir = directories
        show_dir = out / "overlays" if out and overlays else show_dir
        rows: dict[str, list[dict]] = {}  # by name: the processes' last batches repeat some images
        slice_records: dict[str, dict] = {}

        def write(entry: dict, prediction: Prediction) -> tuple[dict, np.ndarray] | None:
            """Writes a prediction. Returns a frame's overlay, as a video is written in order."""
            prediction = remove_nodata(writer, entry, prediction, len(metainfo["classes"]))
            if out:
                indices = {name: entry[key] for key, name in _INDEX_COLUMNS.items() if key in entry}
                image_rows = writer.save(prediction, entry, metainfo["classes"], out)
                rows[entry["name"]] = [row | indices for row in image_rows]
                if not writer.TABLE_FILE_NAME and (record := get_slice_record(entry)):
                    slice_records[entry["name"]] = record
            if show_dir:
                overlay = writer.draw(load_rgb_image(entry), prediction, metainfo)
                if "video" in entry:
                    return entry, overlay
                write_image(show_dir / f"{entry['name']}.jpg", overlay)
            return None

        videos = stack.enter_context(_VideoWriter(show_dir))

        # Encoding the files takes longer than a GPU's prediction, so threads do it meanwhile.
        thread_count = min(max(count_workers("auto"), 1), 4)
        pool, pending = stack.enter_context(ThreadPoolExecutor(thread_count)), deque[Future]()

        def add(entry: dict, prediction: Prediction) -> None:
            pending.append(pool.submit(write, entry, prediction))
            is_large = math.prod(entry["shape"]) > _LARGE_IMAGE_PIXELS
            while len(pending) > (0 if is_large else thread_count):
                videos.add(pending.popleft().result())

        yield add
        for job in pending:
            videos.add(job.result())
        videos.close()
        rows, slice_records = _gather_shards(rows), _gather_shards(slice_records)
        if out and is_main_process():
            records = [slice_records[name] for name in sorted(slice_records)]
            write_label_volumes(records, out / "labels")
            write_json(out / _CLASSES, list(metainfo["classes"]), indent=None)
            if finalise:
                finalise(out)
            table = [row for name in sorted(rows) for row in rows[name]]
            if writer.TABLE_FILE_NAME and writer.TABLE_FILE_NAME.endswith(".csv"):
                write_csv(out / writer.TABLE_FILE_NAME, table)
            elif writer.TABLE_FILE_NAME:
                write_json(out / writer.TABLE_FILE_NAME, table, indent=None)

"""Reads and writes videos, through PyAV."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from mmplda.data.cache import derive_directory
from mmplda.data.writing import write_file
from mmplda.errors import UserError

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")

_SAMPLING_FPS = 2
_MIN_FRAMES, _MAX_FRAMES = 50, 1000  # of one video, for training
_DEFAULT_FPS = 25.0
_MAX_HEADER_ERROR = 0.1  # of the frame count
_MAX_MISSING_DURATION = 0.05  # of the stated duration
_REORDER_DEPTH = 4  # the last packet's frame is among this many last frames
_TRANSPORT_PACKET_SIZES = (188, 192, 204)  # bytes
_BT709, _SRGB, _HDR_TRANSFERS = 1, 13, (16, 18)  # H.273's codes. HDR is PQ or HLG
_TIME_BASE = Fraction(1, 90_000)
_DEMUXERS = "asf,avi,dv,flv,gif,h264,hevc,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,mxf,ogg"
# No playlist or concatenation demuxer, and no protocol: FFmpeg reads only the open file.
_OPEN_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}


class Timeline(NamedTuple):
    """A video's frame start ``times``, in seconds ascending from 0, and its mean frame ``rate``.

    ``nominal_count`` is the header's frame count if that is plausible, or else ``len(times)``.
    """

    times: np.ndarray
    rate: float
    nominal_count: int

    def get_time(self, index: int) -> float:
        """Returns the start of frame ``index``, which is extrapolated beyond the last packet."""
        known_index = min(index, len(self.times) - 1)
        return float(self.times[known_index] + (index - known_index) / self.rate)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yields the container and its video stream, and converts FFmpeg's errors to ``UserError``."""
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=_OPEN_OPTIONS) as video:
            cover_art = av.stream.Disposition.attached_pic
            streams = [s for s in video.streams.video if not s.disposition & cover_art]
            if not streams or streams[0].codec_context is None:
                raise UserError(f"{path}: not a video. It has no stream with a known video codec.")
            yield video, streams[0]
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"{path}: not a video, or a damaged one ({error.strerror}).") from error


def _find_truncation(container: Any, stream: Any, end_time: float, interval: float) -> str | None:
    """Returns the evidence that the file is truncated, or None.

    In seconds, ``end_time`` is the last packet's end, and ``interval`` the mean frame duration.
    """
    name, duration = container.format.name, (container.duration or 0) / 1e6
    if "mov" in name and any(e.pos + e.size > container.size for e in stream.index_entries):
        return "Its index lists frames beyond the end of the file."
    if "matroska" in name and end_time + 2 * interval < (1 - _MAX_MISSING_DURATION) * duration:
        return f"It states {duration:.1f} seconds, and holds {end_time:.1f}."
    if name == "avi" and 0 < container.size < _read_riff_size(container.name):
        return "It is smaller than its header states."
    if name == "mpegts" and all(container.size % size for size in _TRANSPORT_PACKET_SIZES):
        return "It ends inside a packet."
    return None


def _read_riff_size(file_name: str) -> int:
    """Returns the size in an AVI file's header, or 0 if it was written as a stream."""
    with Path(file_name).open("rb") as file:
        size = int.from_bytes(file.read(8)[4:], "little")
    return 0 if size == 2**32 - 1 else size


def read_timeline(path: Path) -> Timeline:
    """Returns the timeline of the packets that the file holds, and rejects a truncated file."""
    timestamps, end_time, is_incomplete = [], 0.0, False
    with _open_video(path) as (container, stream):
        for packet in filter(lambda packet: packet.size, container.demux()):
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:
                end = (timestamp + (packet.duration or 0)) * packet.time_base
                end_time = max(end_time, float(end))
            if packet.stream.index == stream.index:
                is_incomplete = packet.is_corrupt
                if not packet.is_discard:  # an edit list hides the frames before a cut
                    timestamps.append(timestamp)
        if not timestamps:
            raise UserError(f"{path}: truncated. It holds no frame.")
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        rate, count = rate if 0 < rate < 1000 else _DEFAULT_FPS, len(timestamps)
        times = np.arange(count) / rate
        if None not in timestamps and len(set(timestamps)) == count:
            times = (np.sort(timestamps) - min(timestamps)) * float(stream.time_base)
        nominal_count = stream.frames or int((container.duration or 0) / 1e6 * rate + 0.5)
        if abs(nominal_count - count) > _MAX_HEADER_ERROR * count:
            nominal_count, rate = count, (count - 1) / times[-1] if count > 1 else rate
        cause = _find_truncation(container, stream, end_time, 1 / rate)
    if cause or is_incomplete:
        raise UserError(f"{path}: truncated. {cause or 'Its last frame is incomplete.'}")
    return Timeline(times, float(rate), nominal_count)


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yields PyAV's frames. Packets that precede the first key frame may fail to decode."""
    import av

    stream.thread_type, has_started = "SLICE", False  # frame threads would hide the errors
    for packet in container.demux(stream):
        has_started = has_started or packet.is_keyframe
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if has_started:
                raise


def _convert_fields(frame: Any) -> Any:
    """Returns an interlaced frame in BGR. Each field's chroma is upsampled separately."""
    from av.filter import Graph

    graph = Graph()
    size = {"width": frame.width, "height": frame.height}
    source = graph.add_buffer(**size, format=frame.format, time_base=_TIME_BASE)
    filters = graph.add("scale", "interl=1:flags=bicubic"), graph.add("format", "bgr24")
    graph.link_nodes(source, *filters, graph.add("buffersink")).configure()
    graph.push(frame)
    return graph.pull()


def _to_upright_rgb(frame: Any, reformatter: Any) -> np.ndarray:
    """Returns H×W×3 uint8 RGB. It equals OpenCV's, on which the checksums in stored runs depend."""
    frame = _convert_fields(frame) if frame.interlaced_frame else frame
    is_hdr = frame.color_trc in _HDR_TRANSFERS
    tone_mapping = {"dst_color_trc": _BT709, "dst_color_primaries": _BT709} if is_hdr else {}
    bgr = reformatter.reformat(frame, format="bgr24", interpolation="BICUBIC", **tone_mapping)
    return np.ascontiguousarray(np.rot90(bgr.to_ndarray(), round(frame.rotation / 90))[..., ::-1])


def read_frames(path: Path, stride: int = 1) -> Iterator[tuple[int, np.ndarray]]:
    """Yields every ``stride``-th frame's number, from 0, and its upright H×W×3 RGB bytes."""
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()
    corruption_flags: deque[bool] = deque(maxlen=_REORDER_DEPTH)
    with _open_video(path) as (container, stream):
        for number, frame in enumerate(_decode_frames(container, stream)):
            corruption_flags.append(frame.is_corrupt)
            if number % stride == 0:
                yield number, _to_upright_rgb(frame, reformatter)
    if not corruption_flags or any(corruption_flags):
        raise UserError(f"{path}: truncated. Its last frame cannot be decoded.")


def extract_frames(path: Path) -> list[Path]:
    """Returns cached files of evenly spaced frames, since seeking at each step would be slow."""

    def write_frames(directory: Path) -> None:
        _, rate, count = read_timeline(path)
        stride = min(round(rate / _SAMPLING_FPS), count // _MIN_FRAMES)
        for number, frame in read_frames(path, max(stride, ceil(count / _MAX_FRAMES), 1)):
            _, content = cv2.imencode(".jpg", frame[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])
            write_file(directory / f"{number:06d}.jpg", content.tobytes())

    return sorted(derive_directory(path, write_frames, "video frames").iterdir())


@contextmanager
def open_video_writer(path: Path, rate: float) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Writes H.264 for browsers. Yields a function that adds H×W×3 uint8 RGB at a start time.

    All frames get the first one's size, padded to even sides. The last lasts ``1 / rate`` seconds.
    """
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    last_timestamp = -1

    def add_frame(pixels: np.ndarray, time: float) -> None:
        nonlocal last_timestamp
        padding = [(0, side % 2) for side in pixels.shape[:2]]
        frame = av.VideoFrame.from_ndarray(np.pad(pixels, [*padding, (0, 0)], "edge"), "rgb24")
        if last_timestamp < 0:
            stream.width, stream.height = frame.width, frame.height
        frame = frame.reformat(stream.width, stream.height, "yuv420p", dst_colorspace="ITU709")
        frame.pts = last_timestamp = max(round(time / _TIME_BASE), last_timestamp + 1)
        frame.time_base = _TIME_BASE
        mux_packets(stream.encode(frame))

    def mux_packets(packets: list) -> None:
        for packet in packets:
            packet.duration = round(1 / rate / packet.time_base)
            container.mux(packet)

    try:
        with av.open(str(path.absolute()), "w", "mp4", {"movflags": "faststart"}) as container:
            # With no B-frames, a variable frame rate keeps its duration.
            options = {"crf": "20", "preset": "veryfast", "bf": "0"}
            frame_rate = Fraction(rate).limit_denominator(1001)
            stream = container.add_stream("libx264", frame_rate, options)
            codec = stream.codec_context
            codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
            codec.colorspace = codec.color_primaries = _BT709
            codec.color_trc = _SRGB
            yield add_frame
            mux_packets(stream.encode())
    except av.FFmpegError as error:
        raise UserError(f"Cannot write the video {path.name}: {error.strerror}.") from error

import csv
import json
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import mmplda
from helpers import generate_scene, run_mmplda_command, save_image
from mmplda.data.pixels.videos import extract_frames, open_video_writer, read_frames, read_timeline
from mmplda.data.windows import load_rgb_image
from mmplda.errors import UserError
from mmplda.tasks import get_task_spec
from task_helpers import TASKS, train, write_data


def write_video(path, frames, rate=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return path


def read_with_opencv(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1].copy())
    return frames, capture.get(cv2.CAP_PROP_FPS)


def build_target_dataset(task, root):
    return get_task_spec(task).dataset_type(str(root), labelled=False, scale=(64, 64))


@pytest.mark.parametrize("task", TASKS)
def test_target_frames_are_evenly_spaced(task, tmp_path):
    frames = [np.full((32, 48, 3), (number, 0, 200), np.uint8) for number in range(200)]
    path = write_video(tmp_path / "é a.avi", frames)
    entries = list(build_target_dataset(task, path).entries())
    assert [entry["name"] for entry in entries] == [f"é a/{n:06d}" for n in range(0, 200, 4)]
    np.testing.assert_allclose(list(map(load_rgb_image, entries)), frames[::4], atol=4)
    assert len({(entry["group"], entry["image_key"]) for entry in entries}) == 1
    save_image(tmp_path / "still.png", frames[0])
    write_video(path, frames[:7])
    assert len(build_target_dataset(task, tmp_path)) == 8 and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("kept_fraction", [0, 0.3])
@pytest.mark.parametrize("suffix", ["mp4", "avi"])
def test_corrupt_video_is_rejected(suffix, kept_fraction, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (60, 32, 48, 3), dtype=np.uint8)
    path = write_video(tmp_path / f"a.{suffix}", frames)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=rf"a\.{suffix}: (not a video|truncated)"):
        build_target_dataset("seg", tmp_path)


NOISE = np.random.default_rng(0).integers(0, 256, (30, 32, 48, 3), dtype=np.uint8)
CODECS = {"webm": "libvpx", "mpg": "mpeg2video", "wmv": "wmv2", "avi": "mpeg4"}


def encode_video(path, frames, ticks=None, audio_seconds=0, rotation=0):
    """Writes frames at ``ticks`` of 1/25 s. An MP4's edit list hides those before 0."""
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", "mpegts" if path.suffix == ".mts" else None, options) as container:
        stream = container.add_stream(CODECS.get(path.suffix[1:], "libx264"), 25)
        stream.height, stream.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        audio = container.add_stream("pcm_u8", 8000, layout="mono") if audio_seconds else None
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        for second in range(audio_seconds):
            audio_frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.uint8), "u8", "mono")
            audio_frame.sample_rate, audio_frame.pts = 8000, 8000 * second
            container.mux(audio.encode(audio_frame))
    return path


@pytest.mark.parametrize(
    ("name", "ticks", "audio_seconds"),
    [
        ("cut.mp4", range(-21, 9), 0),
        ("variable.mkv", [*range(10), *range(10, 210, 10)], 0),
        ("variable.webm", [*range(10), *range(10, 210, 10)], 0),
        ("audio.mkv", range(30), 9),
    ],
)
def test_frame_count_comes_from_packets(name, ticks, audio_seconds, tmp_path):
    frames = [np.full((32, 48, 3), 8 * index, np.uint8) for index in range(30)]
    path = encode_video(tmp_path / name, frames, ticks, audio_seconds)
    times = [tick / 25 for tick in ticks if tick >= 0]
    np.testing.assert_allclose(read_timeline(path).times, times)
    levels = [np.mean(Image.open(file)) for file in extract_frames(path)]
    np.testing.assert_allclose(levels, 8 * np.arange(30)[-len(times) :], atol=3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi", "mts", "mpg", "wmv"])
def test_frames_match_opencv_and_truncation_is_rejected(suffix, tmp_path):
    path = encode_video(tmp_path / f"a.{suffix}", NOISE, rotation=90 * (suffix == "mp4"))
    np.testing.assert_array_equal([rgb for _, rgb in read_frames(path)], read_with_opencv(path)[0])
    path.write_bytes(path.read_bytes()[: int(0.6 * path.stat().st_size)])
    with pytest.raises(UserError, match=rf"a\.{suffix}: (truncated|.*damaged)"):
        extract_frames(path)


def test_interlaced_frames_match_opencv(tmp_path):
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"x264-params": "interlaced=1"})
        stream.height, stream.width = NOISE.shape[1:3]
        container.mux(stream.encode(av.VideoFrame.from_ndarray(NOISE[0], "rgb24")))
        container.mux(stream.encode())
    np.testing.assert_array_equal([rgb for _, rgb in read_frames(path)], read_with_opencv(path)[0])


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode_video(tmp_path / "a.mkv", NOISE[:2])
    (path := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mkv\n")
    with pytest.raises(UserError, match=r"list\.mp4: not a video"):
        extract_frames(path)


@pytest.mark.parametrize("shape", [(33, 47), (1, 1), (2, 5000)])
def test_overlay_video_is_h264_and_keeps_timestamps(shape, tmp_path):
    times, colour = [0, 0.04, 0.5, 2], (200, 90, 30)
    with open_video_writer(path := tmp_path / "a.mp4", 25) as add_frame:
        for time in times:
            add_frame(np.full((*shape, 3), colour, np.uint8), time)
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, container.duration) == ("h264", "yuv420p", 2_040_000)
        assert [frame.time for frame in container.decode()] == pytest.approx(times)
    np.testing.assert_allclose(read_with_opencv(path)[0][3][0, 0], colour, atol=4)


@pytest.mark.parametrize("task", TASKS)
def test_predict_writes_per_frame_results_and_overlay_video(task, tmp_path):
    data = write_data(task, tmp_path / "data")
    scenes = [generate_scene(np.random.default_rng(seed), [0, 1, 2])[0] for seed in range(20)]
    write_video(data.target / "images/clip.mp4", scenes, rate=12)
    train(task, data, run := tmp_path / "run")
    for name in ("a", "b"):
        path = write_video(tmp_path / f"in/{name}.mp4", scenes, rate=12)
    out = tmp_path / "out"
    assert run_mmplda_command("predict", run, tmp_path / "in", "--out", out) == 0
    frames, rate = read_with_opencv(path)
    prediction, overlays = (
        mmplda.load(run).predict(frames[17]),
        read_with_opencv(out / "overlays/b.mp4"),
    )
    assert (len(overlays[0]), overlays[1]) == (20, rate)
    if task == "seg":
        np.testing.assert_array_equal(Image.open(out / "labels/b/000017.png"), prediction.labels)
        correlations = [
            np.corrcoef(overlay.ravel(), frames[17].ravel())[0, 1] for overlay in overlays[0]
        ]
        assert np.argmax(correlations) == 17
    elif task == "det":
        rows = json.loads((out / "predictions.json").read_bytes())
        scores = [r["score"] for r in rows if (r["file_name"], r["frame"]) == ("b.mp4", 17)]
        assert scores and scores == pytest.approx(prediction.scores, abs=1e-4)
    else:
        row = list(csv.DictReader((out / "predictions.csv").read_text().splitlines()))[37]
        assert (row["file"], row["frame"]) == ("b.mp4", "17")
        assert float(row["score"]) == pytest.approx(prediction.scores.max(), abs=1e-4)

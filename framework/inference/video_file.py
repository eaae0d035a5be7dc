"""Streams frames through ffmpeg into an MP4 or a GIF, so that memory does not grow with a clip's length."""

import math
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noisyrl.errors import UsageError
from noisyrl.extras import require_extra
from noisyrl.framework.runs.files import WriteError, replace_atomically

_MIN_FRAME_SIZE = 400  # smaller frames are upscaled by an integer factor until their longer side reaches this
_MAX_GIF_FRAME_RATE = 50  # browsers play faster GIFs at 10 frames per second
# For browsers and phones: H.264 in yuv420p, which requires even dimensions, with the moov atom first.
_MP4_ARGS = "-c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p -colorspace smpte170m -movflags +faststart -f mp4"
_PAD_FILTER = "pad=ceil(iw/2)*2:ceil(ih/2)*2"
_LOSSLESS_ARGS = "-c:v qtrle -f mov"


def require_video_file(file: Path) -> None:
    if file.suffix.lower() not in (".mp4", ".gif"):
        raise UsageError(f"The video path {file} must end in .mp4 or .gif.")
    if file.is_dir():
        raise UsageError(f"The video path {file} is a directory.")
    try:
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write a video in {file.parent}: {error.strerror}.") from None
    require_extra("A video", "video", "imageio_ffmpeg")


@contextmanager
def open_video_writer(file: Path) -> Iterator["VideoWriter"]:
    """Creates or replaces `file` atomically, once the video is complete."""
    with tempfile.TemporaryDirectory(prefix="noisyrl-video-") as directory:
        writer = VideoWriter(file, Path(directory))
        try:
            yield writer
            writer.finish()
        finally:
            writer.stop()


class VideoWriter:
    """The first frame determines the frame size and the frame rate."""

    def __init__(self, file: Path, directory: Path) -> None:
        self._file, self._clip_path, self._log_path = file, directory / "clip", directory / "ffmpeg.log"
        self._lossless_path = directory / "frames.mov" if file.suffix.lower() == ".gif" else None
        self._process: subprocess.Popen[bytes] | None = None
        self.frame_count, self.frame_rate = 0, 1.0

    @property
    def seconds(self) -> float:
        return self.frame_count / self.frame_rate

    def add_frame(self, frame: Any, frame_rate: float) -> None:
        pixels = convert_to_rgb(frame)
        if self._process is None:
            self._shape, self.frame_rate = pixels.shape, frame_rate
            self._start_encoding()
        if pixels.shape != self._shape:
            raise UsageError(f"The environment's frames changed shape, from {self._shape} to {pixels.shape}.")
        assert self._process is not None and self._process.stdin is not None
        try:
            self._process.stdin.write(pixels.tobytes())
        except BrokenPipeError:
            self._wait_for_ffmpeg()
            raise
        self.frame_count += 1

    def finish(self) -> None:
        self._wait_for_ffmpeg()
        if self._lossless_path is not None:  # two passes, or ffmpeg buffers every frame to compute the palette
            palette = self._lossless_path.with_name("palette.png")
            self._start_ffmpeg("-i", self._lossless_path, "-vf", "palettegen", palette)
            self._wait_for_ffmpeg()
            rate = min(self.frame_rate, _MAX_GIF_FRAME_RATE)
            filters = f"[0]fps={rate},{self._scale_filter}[large];[large][1]paletteuse=dither=none:diff_mode=rectangle"
            inputs = "-i", self._lossless_path, "-i", palette
            self._start_ffmpeg(*inputs, "-lavfi", filters, "-f", "gif", self._clip_path)
            self._wait_for_ffmpeg()
        with replace_atomically(self._file) as temporary_path:
            shutil.copyfile(self._clip_path, temporary_path)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            with suppress(BrokenPipeError), self._process:
                pass

    @property
    def _scale_filter(self) -> str:
        factor = math.ceil(_MIN_FRAME_SIZE / max(self._shape[:2]))
        return f"scale=iw*{factor}:ih*{factor}:flags=neighbor"

    def _start_encoding(self) -> None:
        height, width, _ = self._shape
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self.frame_rate} -i -".split()
        if self._lossless_path is not None:
            self._start_ffmpeg(*source, *_LOSSLESS_ARGS.split(), self._lossless_path)
        else:
            filters = f"{self._scale_filter},format=rgb24,{_PAD_FILTER}"
            self._start_ffmpeg(*source, "-vf", filters, *_MP4_ARGS.split(), self._clip_path)

    def _start_ffmpeg(self, *arguments: str | Path) -> None:
        """imageio's own writer ignores ffmpeg's exit status, so a full disk would go undetected."""
        from imageio_ffmpeg import get_ffmpeg_exe

        with self._log_path.open("wb") as log:
            command = [get_ffmpeg_exe(), "-v", "error", "-xerror", "-y", *arguments]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def _wait_for_ffmpeg(self) -> None:
        assert self._process is not None
        self._process.communicate()
        if status := self._process.returncode:
            reason = self._log_path.read_text(errors="replace").strip().partition("\n")[0] or f"status {status}"
            raise WriteError(f"Cannot write {self._file}: ffmpeg failed ({reason}).")


def convert_to_rgb(frame: Any) -> NDArray[np.uint8]:
    """Accepts greyscale, RGB or RGBA. Booleans and floats in [0, 1] are scaled to [0, 255]."""
    pixels = np.asarray(frame)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.dtype.kind not in "buif" or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UsageError(
            "Cannot record the environment: in 'rgb_array' mode, render() must return a [height, width, 3] "
            f"array, but it returned {type(frame).__name__} of shape {np.shape(frame)}."
        )
    pixels = pixels[..., :3]
    if pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels.astype(np.float32))
        scale = 255 if pixels.dtype.kind in "bf" and values.max() < 1.5 else 1  # shading may overshoot 1 a little
        pixels = (values * scale).clip(0, 255).round().astype(np.uint8)
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))

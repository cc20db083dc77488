"""Decodes one recording with FFmpeg, through PyAV."""

import struct
from typing import Any

import av
import numpy as np

from schemas.errors import BadRecord
from transforms.audio.byte_range import ByteRange
from transforms.audio.mixdown import Mixdown

# FFmpeg recognizes a format by its content. Without these options, it would follow a playlist to
# other files and to URLs.
_ONLY_THESE_BYTES = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,ogg,mp3,aac,mov,matroska,asf",
    "protocol_whitelist": "none",
}
# Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is told to ignore them.
# Later releases accept such tags, and no longer have the argument.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)

# The NumPy types of FFmpeg's sample formats. The only other format is float64.
_SAMPLE_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4"}


def decode(data: ByteRange, demuxer: str | None, mixdown: Mixdown) -> None:
    """Decodes the first audio stream of `data` into `mixdown`.

    Args:
        demuxer: FFmpeg's name for the format, or None to let FFmpeg recognize the format.

    Raises:
        BadRecord: The recording is cut short, damaged, or in no known format.
    """
    data.seek(0)
    try:
        container = av.open(data, "r", demuxer, container_options=_ONLY_THESE_BYTES, **_ANY_TAGS)
    except av.FFmpegError:
        raise BadRecord("unreadable clip", "the file is in no known audio format") from None
    with container:
        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise BadRecord("unreadable clip", "the file holds no sound in a known encoding")
        try:
            _decode_stream(container, container.streams.audio[0], mixdown)
        except av.FFmpegError as error:
            raise BadRecord("damaged clip", str(error.strerror)) from None


def _decode_stream(container: Any, stream: Any, mixdown: Mixdown) -> None:
    """Decodes packets until `mixdown` has enough, and only adds up the durations of the rest."""
    codec = stream.codec_context
    is_pcm = codec.name.startswith("pcm_")
    if is_pcm and codec.bit_rate and not _has_whole_samples(codec):
        raise BadRecord("unreadable clip", "the samples have an unknown width")
    if codec.name == "flac":
        codec.options = {"err_detect": "crccheck+explode"}
    rate = 0
    for packet in container.demux(stream):
        # A PCM file that states no length ends in a short packet, which FFmpeg marks as corrupt.
        if packet.is_corrupt and not is_pcm:
            raise BadRecord("cut clip", "the file ends within a frame")
        if rate and packet.duration and not mixdown.frames_wanted(rate, 1):
            mixdown.count_duration(
                float(packet.duration * packet.time_base) - _end_padding(packet) / rate, rate
            )
            continue
        if is_pcm and 0 < packet.size < codec.channels * codec.format.bytes:
            continue  # The recorder stopped within a sample.
        for frame in packet.decode():
            rate = frame.sample_rate
            mixdown.add(_samples(frame)[: _unpadded_length(container, stream, frame)], rate)


def _has_whole_samples(codec: Any) -> bool:
    """Returns False for samples of 5 to 7 bytes, which FFmpeg reads as 8 and turns into noise."""
    return bool(codec.name[:7] != "pcm_s64" or codec.bit_rate == 64 * codec.channels * codec.rate)


def _end_padding(packet: Any) -> int:
    """Returns how many samples at the end of the packet the encoder added as padding."""
    if not packet.has_sidedata("skip_samples"):
        return 0
    return int(struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))[1])


def _unpadded_length(container: Any, stream: Any, frame: Any) -> int | None:
    """Returns how many samples an M4A file has left from this frame's start, or None if unknown.

    The encoder pads the last frame of such a file, and only the stated duration of the stream tells
    where the padding begins. For other formats the result is None.
    """
    if stream.codec_context.name != "aac" or "mov" not in container.format.name:
        return None
    if not stream.duration or frame.pts is None:
        return None
    left = (stream.start_time or 0) + stream.duration - frame.pts
    return round(left * stream.time_base * frame.sample_rate) if left > 0 else None


def _samples(frame: Any) -> np.ndarray:
    """Returns a decoded frame as float32 [samples, channels], with full scale at 1."""
    kind = frame.format.packed.name
    dtype = np.dtype(_SAMPLE_DTYPES.get(kind, "f8"))
    count = frame.samples * (1 if frame.format.is_planar else frame.layout.nb_channels)
    planes = [np.frombuffer(plane, dtype, count) for plane in frame.planes]
    values = np.stack(planes, axis=1).reshape(frame.samples, -1).astype(np.float32, copy=False)
    if dtype.kind == "u":
        values -= 128
    if dtype.kind != "f":
        values /= 2.0 ** (8 * dtype.itemsize - 1)
    return values

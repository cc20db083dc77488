"""One recording through FFmpeg, by way of PyAV."""

import struct
from typing import Any

import av
import numpy as np

from schemas.errors import BadRecord
from transforms.audio.byte_range import ByteRange
from transforms.audio.mixdown import Mixdown

# FFmpeg goes by content, and would follow a playlist to other files and to URLs.
_ONLY_THESE_BYTES = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,ogg,mp3,aac,mov,matroska,asf",
    "protocol_whitelist": "none",
}
# Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is told to ignore them.
# Later releases accept such tags, and no longer have the argument.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)


def decode(data: ByteRange, demuxer: str | None, mixdown: Mixdown) -> None:
    data.seek(0)
    try:
        container = av.open(data, "r", demuxer, container_options=_ONLY_THESE_BYTES, **_ANY_TAGS)
    except av.FFmpegError:
        raise BadRecord("unreadable clip", "it is in no known format of sound") from None
    with container:
        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise BadRecord("unreadable clip", "it holds no sound in a known encoding")
        try:
            _decode_stream(container, container.streams.audio[0], mixdown)
        except av.FFmpegError as error:
            raise BadRecord("damaged clip", str(error.strerror)) from None


def _decode_stream(container: Any, stream: Any, mixdown: Mixdown) -> None:
    codec = stream.codec_context
    is_pcm = codec.name.startswith("pcm_")
    if is_pcm and codec.bit_rate and not _has_whole_samples(codec):
        raise BadRecord("unreadable clip", "its samples have an unknown width")
    if codec.name == "flac":
        codec.options = {"err_detect": "crccheck+explode"}
    rate = 0
    for packet in container.demux(stream):
        # Without a stated length, PCM's last packet is short, and is marked for it.
        if packet.is_corrupt and not is_pcm:
            raise BadRecord("cut clip", "it ends within a frame")
        if rate and packet.duration and not mixdown.frames_wanted(rate, 1):
            mixdown.count_duration(
                float(packet.duration * packet.time_base) - _end_padding(packet) / rate, rate
            )
            continue
        if is_pcm and 0 < packet.size < codec.channels * codec.format.bytes:
            continue  # the recorder stopped within a sample
        for frame in packet.decode():
            rate = frame.sample_rate
            mixdown.add(_samples(frame)[: _unpadded_length(container, stream, frame)], rate)


def _has_whole_samples(codec: Any) -> bool:
    """FFmpeg takes samples of 5 to 7 bytes for 8, and gives noise."""
    return bool(codec.name[:7] != "pcm_s64" or codec.bit_rate == 64 * codec.channels * codec.rate)


def _end_padding(packet: Any) -> int:
    """The samples at its end that the encoder added."""
    if not packet.has_sidedata("skip_samples"):
        return 0
    return int(struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))[1])


def _unpadded_length(container: Any, stream: Any, frame: Any) -> int | None:
    """An M4A file's last frame is filled up, and only its stated duration says by how much."""
    if stream.codec_context.name != "aac" or "mov" not in container.format.name:
        return None
    if not stream.duration or frame.pts is None:
        return None
    left = (stream.start_time or 0) + stream.duration - frame.pts
    return round(left * stream.time_base * frame.sample_rate) if left > 0 else None


def _samples(frame: Any) -> np.ndarray:
    """float32 [frames, channels], with full scale at 1."""
    kind = frame.format.packed.name
    dtype = np.dtype(
        {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4"}.get(kind, "f8")
    )
    count = frame.samples * (1 if frame.format.is_planar else frame.layout.nb_channels)
    planes = [np.frombuffer(plane, dtype, count) for plane in frame.planes]
    values = np.stack(planes, axis=1).reshape(frame.samples, -1).astype(np.float32, copy=False)
    if dtype.kind == "u":
        values -= 128
    if dtype.kind != "f":
        values /= 2.0 ** (8 * dtype.itemsize - 1)
    return values

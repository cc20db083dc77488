import numpy as np
import pytest

from schemas.frames import POOLED_VIEWS, dequantization, frame_level_groups
from tests.inputs import dequantized, frames
from transforms.frames.pooling import pool_frames

STATISTICS = ["mean", "std", "min", "max", "x3", "std_all", "top5"]


def reference(values, statistic):
    if statistic == "top5":
        ordered = np.sort(values, axis=0)[::-1]
        return np.concatenate([ordered, *[ordered[-1:]] * 5])[:5]
    if statistic == "x3":
        return np.cbrt((values**3).mean(axis=0))
    return values.std() if statistic == "std_all" else getattr(values, statistic)(axis=0)


@pytest.mark.parametrize("quantized_range", [(-2.0, 2.0), (0.0, 10.0)])
def test_every_statistic_of_every_view_is_within_1e_5_of_float64(quantized_range):
    videos = [frames(count, count, 32) for count in (1, 2, 10, 11, 257, 513, 10_000)]
    for video in videos:
        video[:, :3] = [255, 127, 0]  # constant; 127 is nearly 0 when dequantized
        video[1:, 3] = 254  # all but constant
    pooled = pool_frames(videos, POOLED_VIEWS, STATISTICS, dequantization(*quantized_range))
    features = frame_level_groups(
        {"rgb": 32}, [], ["all"], STATISTICS, {"rgb": dequantization(*quantized_range)}
    )["*/all"]
    for index, video in enumerate(videos):
        whole, half = dequantized(video, *quantized_range), len(video) // 2
        halves = (whole, whole) if len(video) <= 10 else (whole[:half], whole[half:])
        for view, values in zip(POOLED_VIEWS, (whole, *halves), strict=True):
            for statistic in STATISTICS:
                feature = features[f"{statistic}_rgb"]
                found = (
                    pooled[view][statistic][index].astype(float) * feature.scale + feature.offset
                )
                np.testing.assert_allclose(found, reference(values, statistic), rtol=0, atol=1e-5)
            assert not pooled[view]["std"][index, :3].any()

"""All five under one name, for `beam_jobs` to import on first use."""

from beam_jobs.ptransforms.read_records import ReadRecords
from beam_jobs.ptransforms.read_videos import ReadVideos
from beam_jobs.ptransforms.write_dataset import WriteDataset
from transforms.records.read_dataset import ReadDataset
from transforms.yt8m.pool_frames import PoolFrames

__all__ = ["PoolFrames", "ReadDataset", "ReadRecords", "ReadVideos", "WriteDataset"]

"""From paths to series: finding files, reading each format, and assembling studies. Nothing here knows of models."""

from bt_runtime.scans.assembly import Input, find_masks, find_series, into_studies, series_in_files
from bt_runtime.scans.files import File, files_in_stream, find_files
from bt_runtime.scans.formats import is_scan
from bt_runtime.scans.frames import Frame
from bt_runtime.scans.refusal import Refusal
from bt_runtime.scans.series import Series, series_of_voxels
from bt_runtime.scans.volume import RAS_TO_LPS, Spread, Volume, placed_volume

__all__ = [
    "RAS_TO_LPS",
    "File",
    "Frame",
    "Input",
    "Refusal",
    "Series",
    "Spread",
    "Volume",
    "files_in_stream",
    "find_files",
    "find_masks",
    "find_series",
    "geometry",
    "into_studies",
    "is_scan",
    "placed_volume",
    "series_in_files",
    "series_of_voxels",
    "volume",
]

"""Arrays as .npz files."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from runtime.io.files import replacing


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as (scratch,), zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            if array.dtype.name == "bfloat16":  # which NumPy's format lacks
                array = array.astype(np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)

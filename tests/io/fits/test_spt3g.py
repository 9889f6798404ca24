import subprocess
import sys
from pathlib import Path

import numpy as np

import fieldlens as fl


def test_every_spt3g_layout_gives_the_same_maps(tmp_path):
    # A subprocess is required because pixell's lens_map returns wrong values after spt3g is imported.
    subprocess.run([sys.executable, Path(__file__).with_name("spt3g_files.py")], cwd=tmp_path, check=True)
    paths = sorted(tmp_path.glob("*.fits"))
    expected = np.load(tmp_path / "expected.npy")
    assert len(paths) == 64
    for path in paths:
        actual = fl.read_map(path, unit="mK", dtype="float64").array
        tolerance = 0.1 if "GZIP" in path.name else 1e-5
        np.testing.assert_allclose(actual, expected, atol=tolerance, err_msg=path.name)

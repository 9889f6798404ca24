"""CPU time and peak memory of reading large maps and tables: ``python -m benchmarks.files``."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from astropy.io import fits

from fieldlens.io import Patch, read_map, read_spectra
from fieldlens.theory import fiducial_spectra

PATCH_CENTRE_DEG = (30.0, -20.0)


def write_sparse_fits(path: Path, headers: Sequence[fits.Header]) -> int:
    """Write ``headers`` and a sparse data section for the last header, and return that section's offset."""
    with path.open("wb") as file:
        file.write("".join(header.tostring() for header in headers).encode())
        data_offset = file.tell()
        file.truncate(data_offset + headers[-1].data_size_padded)
    return data_offset


def write_car_map(path: Path) -> None:
    """Write a CAR map with the geometry of ACT's maps, nonzero only around ``PATCH_CENTRE_DEG``."""
    header = fits.PrimaryHDU(np.zeros((3, 2, 2), np.float32)).header
    header.update(NAXIS1=43200, NAXIS2=10320, CTYPE1="RA---CAR", CTYPE2="DEC--CAR")
    header.update(CRVAL1=PATCH_CENTRE_DEG[0], CRPIX1=21600.5, CRPIX2=7560.5, CDELT1=-1 / 120, CDELT2=1 / 120)
    data_offset = write_sparse_fits(path, [header])
    pixels = np.memmap(path, dtype=">f4", mode="r+", offset=data_offset, shape=(3, 10320, 43200))
    pixels[:, 4300:6000, 20700:22500] = 1


def write_healpix_map(path: Path, nside: int = 2048) -> None:
    pixel_count = 12 * nside**2
    header = fits.BinTableHDU.from_columns([fits.Column(name, "1024E") for name in "IQU"]).header
    header.update(NAXIS2=pixel_count // 1024, NSIDE=nside, ORDERING="NESTED", COORDSYS="G")
    data_offset = write_sparse_fits(path, [fits.PrimaryHDU().header, header])
    pixels = np.memmap(path, dtype=">f4", mode="r+", offset=data_offset, shape=3 * pixel_count)
    pixels[:] = 1


def write_spectra_table(path: Path) -> None:
    ell = np.arange(2, 440_000)
    spectra = fiducial_spectra()
    columns = [spectra[name](ell) for name in ("TT", "EE", "BB", "TE")]
    np.savetxt(path, np.column_stack([ell, *columns]), "%.7e", header="l TT EE BB TE")


def measure_read(read_file: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU time of ``read_file`` in seconds, and the peak RSS of the process in MB."""
    start_time = time.process_time()
    read_file()
    cpu_seconds = time.process_time() - start_time
    return cpu_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        car_path = Path(directory, "car.fits")
        healpix_path = Path(directory, "healpix.fits")
        table_path = Path(directory, "table.txt")
        native_patch = Patch(PATCH_CENTRE_DEG, 10)
        resampled_patch = Patch(PATCH_CENTRE_DEG, 10, 3)
        readers: dict[str, Callable[[], object]] = {
            "CAR cutout": partial(read_map, car_path, patch=native_patch),
            "CAR, resampled": partial(read_map, car_path, patch=resampled_patch),
            "HEALPix, resampled": partial(read_map, healpix_path, patch=resampled_patch),
            "text table, 31 MB": partial(read_spectra, table_path),
        }
        # One process per task, because the peak RSS of a process never decreases.
        with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
            pool.apply(write_car_map, [car_path])
            pool.apply(write_healpix_map, [healpix_path])
            pool.apply(write_spectra_table, [table_path])
            for label, read_file in readers.items():
                cpu_seconds, peak_memory_mb = pool.apply(measure_read, [read_file])
                print(f"{label:24} {cpu_seconds:5.1f} CPU seconds {peak_memory_mb:6.0f} MB")


if __name__ == "__main__":
    main()

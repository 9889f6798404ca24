"""Write the spectra of the cosmology of Li et al. 2022, on which the neural networks are trained."""

import numpy as np

import fieldlens as fl
from fieldlens.neural.data.reference_spectra import COSMOLOGY, SPECTRA_TABLE_PATH

ELL_MAX = 7000  # exceeds the multipole of the corners of the Fourier plane at the paper's pixel size
TABLE_HEADER = "From scripts/make_neural_spectra.py. l, then raw C_l: EE, PP, lensed EE, lensed BB"


def main() -> None:
    unlensed = fl.camb_spectra(lmax=ELL_MAX, lensed=False, **COSMOLOGY)
    lensed = fl.camb_spectra(lmax=ELL_MAX, lensed=True, **COSMOLOGY)
    ell = np.r_[2:100, 100:400:4, 400:3000:10, 3000 : ELL_MAX + 1 : 25]
    columns = [spectrum(ell) for spectrum in (unlensed["EE"], unlensed["PP"], lensed["EE"], lensed["BB"])]
    column_formats = ["%d"] + ["%.4e"] * len(columns)
    np.savetxt(SPECTRA_TABLE_PATH, np.column_stack([ell, *columns]), column_formats, header=TABLE_HEADER)


if __name__ == "__main__":
    main()

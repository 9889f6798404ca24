"""Readers of spectra, beams and catalogues in text tables."""

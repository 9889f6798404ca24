"""Readers and writers of maps, masks, weights and transfer functions in FITS files."""

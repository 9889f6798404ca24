"""Noise covariances, their estimation from noise maps, the noise fill, and the whitening that it needs."""

"""The marginal unbiased score expansion (MUSE; Millea and Seljak 2022)."""

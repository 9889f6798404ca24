"""The posterior in the mixed variables of Millea et al. 2021, shared by L-BFGS and HMC."""

# Fits three cosmological parameters to the bandpowers of `fieldlens muse analysis.toml --out muse`.
# Run `cobaya-run bandpower_fit.yaml` in the directory that contains bandpower_likelihood.py and muse/.
likelihood:
  bandpower_likelihood.Bandpowers: {python_path: ., folder: muse}
theory:
  camb:
    extra_args: {lens_potential_accuracy: 4}
params:
  logA: {prior: {min: 2.5, max: 3.5}, ref: 3.045, proposal: 0.01, drop: true}
  As: {value: "lambda logA: 1e-10 * np.exp(logA)"}
  omch2: {prior: {min: 0.08, max: 0.16}, ref: 0.1201, proposal: 0.002}
  H0: {prior: {min: 55, max: 80}, ref: 67.32, proposal: 0.5}
  ombh2: 0.0223828
  ns: 0.966
  tau: 0.0543
  mnu: 0.06
sampler:
  mcmc:
output: chains/bandpowers

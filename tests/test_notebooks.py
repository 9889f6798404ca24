from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# Assertions of each notebook's stated results, which run as an additional last cell.
CHECKS = {
    "bandpowers": """
assert result.converged and all((abs(result.mean[k] - 1) < 3 * result.sd[k]).all() for k in result.mean)
assert power.independent.all() and 0.2 < residual_fraction < 0.8
""",
    "estimators": """
worst_fraction = max(residual_fractions["MAP"], residual_fractions["posterior mean"])
assert worst_fraction < 0.8 * residual_fractions["QE"] < 0.4
""",
    "fields": """
assert counts["fft"] == 1 and fl.dot(residual_b, residual_b) < 1e-6 * fl.dot(lensed["B"], lensed["B"])
assert np.allclose(power["BB"].mean(0) / theory_bb(power.ell), 1, atol=0.2)
""",
    "maps": """
assert "sign" in mismatch.text and not pipeline.run_check(config_path)
assert fl.correlation(mask * fl.read_map("kappa.fits"), mask * truth.kappa, [100, 500]) > 0.6
""",
    "posterior": """
estimate = fl.summarize(chain)["A_phi"]
assert chain.attrs["converged"] and abs(estimate.mean - 1) < 3 * estimate.sd
assert fl.correlation(mask * fl.kappa(phi_mean), mask * fl.kappa(truth["phi"]), [100, 500]) > 0.6
""",
    "rotation": """
estimate = fl.summarize(chain)["A_alpha"]
assert chain.attrs["converged"] and abs(estimate.mean - 1) < 3 * estimate.sd
assert np.isclose(finite_difference, directional_derivative, rtol=0.01)
assert fl.correlation(alpha_mean, truth["alpha"], [100, 600]) > 0.8
""",
}
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def list_display_types(notebook):
    return [
        mime_type
        for output in list_outputs(notebook)
        for mime_type in output.get("data", ())
        if mime_type != "text/plain"
    ]


@parametrize_notebooks
def test_stored_notebook_is_small_and_has_figures_but_no_warnings(path):
    notebook = nbformat.read(path, as_version=4)
    assert "image/png" in list_display_types(notebook)
    assert path.stat().st_size < 180_000
    assert not [
        output
        for output in list_outputs(notebook)
        if output.output_type == "error" or output.get("name") == "stderr"
    ]


@pytest.mark.long
@parametrize_notebooks
def test_notebook_runs_and_passes_its_result_checks(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored_types = list_display_types(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[path.stem]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert list_display_types(notebook) == stored_types

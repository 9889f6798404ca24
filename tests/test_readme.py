from tests.doc_examples import run_examples


def test_readme_example_samples_to_convergence():
    assert run_examples("README.md")["chain"].attrs["converged"]

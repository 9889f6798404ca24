import fieldlens as fl
from tests.doc_examples import run_examples


def test_documented_examples_recover_input_potential_and_amplitude():
    with fl.using_threads(1):
        namespace = run_examples("docs/quadratic.md")
    assert fl.correlation(namespace["estimate"], namespace["phi"], [100, 500])[0] > 0.7
    assert abs(namespace["result"].A_phi - 1) < 3 * namespace["result"].sd

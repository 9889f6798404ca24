from tests.doc_examples import run_examples
from tests.expressions.differences import assert_gradients_match


def test_model_in_manual_runs_and_has_correct_gradients(rng):
    conditional = run_examples("docs/models.md")["conditional"]
    values = conditional.defaults
    assert_gradients_match(conditional.logpdf, values, conditional.gradient(**values), rng)

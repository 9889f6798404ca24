import pytest
from matplotlib.mathtext import MathTextParser

from fieldlens.instrument.parameters import PARAMETERS, VECTOR_PARAMETERS
from fieldlens.pipeline.reporting.html_report import Section, render_report
from fieldlens.pipeline.reporting.quality_checks import CheckResult
from fieldlens.plotting.quadratic import plot_estimates
from fieldlens.plotting.symbols import format_parameter_label, typeset_html, typeset_mathtext


def test_every_survey_parameter_has_valid_mathtext_and_html():
    parser = MathTextParser("path")
    for parameter_name in PARAMETERS:
        name = f"{parameter_name}[1]" if parameter_name in VECTOR_PARAMETERS else parameter_name
        label = format_parameter_label(name)
        assert label[0] == label[-1] == "$", name
        parser.parse(label)
        assert typeset_html(name) != name


def test_typeset_html_replaces_symbols_and_escapes_other_text():
    assert (
        typeset_html("beta[1] = 1 +- 2 < 3, chi-squared of kappa.")
        == "β<sub>1</sub> = 1 ± 2 &lt; 3, χ² of κ."
    )


@pytest.mark.parametrize(
    "name", ["kappa.fits", "runs/A_phi", "phi/data", "d_phi", "no-beta", "--ess", "delphi", "A_phi2", "RDN0"]
)
def test_symbol_inside_file_name_or_identifier_is_not_typeset(name):
    assert typeset_html(name) == typeset_mathtext(name) == format_parameter_label(name) == name


def test_dollar_signs_in_names_are_escaped_in_figures():
    assert format_parameter_label("$A_phi$") == r"\$A_phi\$"
    assert typeset_mathtext("kappa for $5") == r"$\kappa$ for \$5"


def test_report_shows_user_text_literally():
    label = r"<b> kappa $\notmath{$"
    figure = plot_estimates({label: (1.0, 0.1)})
    html = render_report(
        "Comparison",
        [Section(label, label, figure)],
        {"Settings": {"A_phi": label}},
        check_results=[CheckResult(False, f"{label}: <script>")],
        estimates=[f"{label}: A_phi = 1"],
        source=label,
        labels=[label],
    )
    escaped_label = r"&lt;b&gt; kappa $\notmath{$"
    assert f"{escaped_label}: <i>A</i><sub>φ</sub> = 1" in html
    assert f"<th>A_phi</th><td>{escaped_label}" in html
    assert "<b>" not in html
    assert "<script" not in html
    assert figure.axes[0].get_yticklabels()[0].get_text() == r"<b> kappa \$\notmath{\$"

"""The quality checks that several commands apply to their summaries."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fieldlens.inference.instrument_fit import ParameterFit
from fieldlens.inference.postprocessing.goodness_of_fit import GoodnessOfFit
from fieldlens.pipeline.loading.preflight import format_fit
from fieldlens.pipeline.reporting.formatting import format_pte

# As a fraction of the noise power. This much unmodelled power shifts A_phi by a tenth of its error.
MAX_TRANSFER_RESIDUAL = 0.02
# The fraction by which the noise fill may raise the noise power.
MAX_NOISE_INCREASE = 0.03
_MIN_REPORTED_LOSS = 5e-4


class CheckResult(NamedTuple):
    """Whether a quality check passed, and the sentence that the terminal and the report show."""

    passed: bool
    text: str


def build_check_result(
    passed: bool, template: str, *, if_passed: str, if_failed: str, advice: str = ""
) -> CheckResult:
    """Insert ``if_passed`` or ``if_failed`` at the first ``{}``, and append ``advice`` after a failure."""
    text = template.replace("{}", if_passed if passed else if_failed, 1)
    if advice and not passed:
        text = f"{text} {advice}"
    return CheckResult(bool(passed), text)


def _check_chi_squared(entry: Mapping[str, Any]) -> CheckResult:
    pte = entry.get("pte")
    if pte is None:  # a summary of release 0.1.0
        pte = GoodnessOfFit(entry["value"], entry["expected"], entry["sd"]).pte
    if "range" in entry:
        lower_bound, upper_bound = entry["range"]
        observed = f"{lower_bound:.0f} to {upper_bound:.0f}"
        probability = f"{format_pte(pte)} at {entry['value']:.0f}"
    else:
        observed = f"{entry['value']:.0f}"
        probability = format_pte(pte)
    expected = f"{entry['expected']} +- {entry['sd']:.0f}"
    return build_check_result(
        entry["in_band"],
        f"The model {{}} the data: chi-squared is {observed}, against {expected} ({probability}).",
        if_passed="fits",
        if_failed="does NOT fit",
        advice="Check the noise, units, beam and sign of U.",
    )


def describe_instrument_fits(summary: Mapping[str, Any]) -> list[CheckResult]:
    """Report each instrument parameter that the run fitted or marginalized. These results always pass."""
    results = []
    for name, entry in summary.get("instrument", {}).items():
        if entry["rejected"]:
            reason = f"The data reject the default of {name}"
        elif entry["added"]:
            reason = f"The other instrument errors make {name} uncertain too"
        else:
            reason = f"{name} is a free parameter"
        fit = format_fit(name, ParameterFit(entry["value"], entry["sd"]))
        action = "it was marginalized" if entry["marginalized"] else f"it was fitted: {fit}"
        results.append(CheckResult(True, f"{reason}, so {action}."))
    return results


def _check_fill_losses(summary: Mapping[str, Any]) -> list[CheckResult]:
    results = []
    for name, losses in summary.get("channels", {}).items():
        noise_increase = losses["alpha"] ** 2 - 1
        if max(noise_increase, losses["lost_mode_fraction"]) < _MIN_REPORTED_LOSS:
            continue
        text = (
            f"In the channel {name}, the noise fill raises the noise power by {noise_increase:.1%}, "
            f"and {losses['lost_mode_fraction']:.1%} of the modes are lost at the mask's edges."
        )
        passed = noise_increase <= MAX_NOISE_INCREASE
        results.append(CheckResult(passed, text if passed else f"{text} Apodize the mask more widely."))
    return results


def _check_transfer_residual(residual: float) -> CheckResult:
    return build_check_result(
        residual <= MAX_TRANSFER_RESIDUAL,
        f"The transfer function {{}} its simulations: the residual is {residual:.1%} of the noise power.",
        if_passed="describes",
        if_failed="does NOT describe",
    )


def evaluate_model_checks(summary: Mapping[str, Any]) -> list[CheckResult]:
    """Check the entries from ``summarize_model_fit``, and report the instrument fits."""
    results = [
        _check_chi_squared(summary["chi_squared"]),
        *describe_instrument_fits(summary),
        *_check_fill_losses(summary),
    ]
    if "transfer_residual" in summary:
        results.append(_check_transfer_residual(summary["transfer_residual"]))
    return results

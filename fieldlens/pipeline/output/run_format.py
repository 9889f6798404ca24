"""The versions of ``run.json`` and ``summary.json``, and the migrations that are applied on reading.

Version 2 of ``run.json`` adds ``files``, the run's manifest, and stores each option as its own value, where
version 1 has placeholders and the key ``marginal``. Version 2 of ``summary.json`` only adds keys, such as
``command``, and a summary keeps its ``format`` when it is read.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fieldlens.errors import InputError
from fieldlens.runtime.fingerprint import compute_file_digest

FORMAT_VERSION = 2
RECORD_FILE = "run.json"
SUMMARY_FILE = "summary.json"

# The results that every finished run of version 1 has, by command. Others depend on the model.
_MAP_RESULTS = ("report.html", "kappa.fits", "noise-fill.fits", "delensed/maps.fits")
_MCMC_RESULTS = (
    *_MAP_RESULTS,
    "chain.zarr",
    "posterior-maps/kappa_mean.fits",
    "posterior-maps/kappa_sd.fits",
)
_VERSION_1_RESULTS = {
    "sample": _MCMC_RESULTS,
    "demo": _MCMC_RESULTS,
    "map": _MAP_RESULTS,
    "muse": _MAP_RESULTS,
    "qe": ("report.html", "kappa.fits", "bandpowers.txt", "covariance.txt"),
    "simulate": ("analysis.toml", "truth.json", "true_kappa.fits", "data.fits", "mask.fits", "beam.txt"),
    "neural simulate": (),
    "neural train": ("report.html", "model.safetensors"),
}
_VERSION_1_DIRECTORIES = ("delensed", "posterior-maps", "demo-survey")
# Bytes that a result of version 1 contains, by the suffix of its name.
_VERSION_1_SIGNATURES = {
    ".fits": (b"sign of U as in HEALPix, opposite to IAU", b"l = 0 is the first pixel"),
    ".html": (b"<tr><th>fieldlens</th>",),
    ".safetensors": (b"fieldlens",),
    ".txt": (b"# l_min l_max ", b"# L_min L_max ", b"# The covariance of ", b"# l, and what ", b"# l B_l"),
}
# The placeholder that version 1 stores for None, and the settings that can have it, by command.
_VERSION_1_PLACEHOLDERS = {
    "qe": ("default", ("bins",)),
    "validate": ("default", ("chains", "ess", "steps", "seed", "thin")),
    "neural train": ("none", ("steps", "minutes", "maps", "discriminator_rate")),
}


class CorruptFileError(InputError):
    """A JSON file of a run cannot be read or parsed."""


class RunRecord(NamedTuple):
    """The content of ``run.json``.

    Attributes:
        settings: The run's fingerprint, including its ``command``.
        digests: The digests of its ``Manifest``.
        is_from_earlier_release: Whether the file has version 1.
    """

    settings: dict[str, Any]
    digests: dict[str, list[str]]
    is_from_earlier_release: bool


def format_versioned_json(content: Mapping[str, Any]) -> str:
    return json.dumps({**content, "format": FORMAT_VERSION}, indent=1, allow_nan=False) + "\n"


def read_versioned_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise CorruptFileError(f"{path}: cannot be read: {error}") from error
    if not isinstance(content, dict) or content.get("format") not in (1, FORMAT_VERSION):
        raise InputError(f"{path}: is from another program, or from a later release of fieldlens")
    return content


def _read_record_json(directory: Path) -> dict[str, Any]:
    path = directory / RECORD_FILE
    content = read_versioned_json(path)
    if not isinstance(content.get("settings"), dict) or not isinstance(
        content["settings"].get("command"), str
    ):
        raise InputError(f"{path}: is from another program")
    return content


def read_summary(directory: Path) -> dict[str, Any]:
    """Read the summary of the finished run in ``directory``. The result always has a ``command``."""
    summary = read_versioned_json(directory / SUMMARY_FILE)
    if "command" not in summary:
        summary["command"] = _read_record_json(directory)["settings"]["command"]
    if summary["format"] == 1 and summary["command"] == "muse" and len(summary["parameters"]) > 1:
        summary["has_unit_dependent_covariance"] = True
    return summary


def read_record(directory: Path, result_names: Collection[str]) -> RunRecord:
    """Read the ``run.json`` in ``directory``, whose run may have written the files ``result_names``."""
    try:
        content = _read_record_json(directory)
    except InputError as error:
        raise InputError(f"{error}; choose another directory with --out") from error
    settings = _migrate_settings(content["settings"])
    if content["format"] == 1:
        digests = dict(_list_version_1_files(directory, settings["command"], result_names))
        return RunRecord(settings, digests, is_from_earlier_release=True)
    if not isinstance(content.get("files"), dict):
        raise InputError(
            f"{directory / RECORD_FILE}: is corrupt: it has no table of files; "
            "choose another directory with --out"
        )
    return RunRecord(settings, content["files"], is_from_earlier_release=False)


def _migrate_settings(stored_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the encodings of version 1. Settings that have none are returned unchanged."""
    settings = dict(stored_settings)
    placeholder, keys = _VERSION_1_PLACEHOLDERS.get(settings["command"], (None, ()))
    for key in keys:
        if settings.get(key) == placeholder:
            settings[key] = None
    if settings["command"] == "map" and "joint" not in settings:
        settings["joint"] = "marginal" not in settings
        if match := re.fullmatch(r"(\d+) simulations, seed (\d+|None)", str(settings.pop("marginal", ""))):
            settings["simulations"] = int(match[1])
            settings["seed"] = None if match[2] == "None" else int(match[2])
    return settings


def _list_version_1_files(
    directory: Path, command: str, result_names: Collection[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield the manifest that version 1 lacks, by recognizing its files from their names and content."""
    summary_path = directory / SUMMARY_FILE
    if summary_path.exists():
        yield from ((name, []) for name in _VERSION_1_RESULTS.get(command, ("report.html",)))
    paths = [directory / name for name in result_names]
    paths += [path for name in _VERSION_1_DIRECTORIES for path in directory.glob(f"{name}/*")]
    for path in filter(Path.is_file, paths):
        if signatures := _VERSION_1_SIGNATURES.get(path.suffix):
            content = path.read_bytes()
            is_result = any(signature in content for signature in signatures)
        elif summary_path.exists():
            is_result = path.stat().st_mtime <= summary_path.stat().st_mtime
        else:
            is_result = path.parent.name == "demo-survey"  # which was written atomically
        if is_result:
            yield path.relative_to(directory).as_posix(), [compute_file_digest(path)]

"""The manual's links, names and examples. Tests beside the code run the examples of the other pages."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest

import fieldlens as fl
from fieldlens import neural, pipeline
from fieldlens.cli import main
from fieldlens.pipeline.commands.registry import load_commands
from fieldlens.pipeline.config import schema
from tests.doc_examples import run_examples

REPOSITORY = Path(__file__).parents[1]
DOCS = REPOSITORY / "docs"
MARKDOWN_PATHS = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]

# The file and the anchor of a Markdown link. The lookbehind skips code like spectra["EE"](1000).
LINK_PATTERN = re.compile(r'(?<!")\]\(([\w./-]*)(?:#([\w-]+))?\)')


def read_page(page):
    return (DOCS / page).read_text(encoding="utf-8")


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def list_anchors(path):
    """Return the anchors that GitHub and MyST generate for the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.+)$", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_index_lists_every_page_and_notebook():
    listed_pages = set(" ".join(extract_code_blocks("index.md", "{toctree}")).split())
    assert {path.stem for path in DOCS.glob("*.md")} - listed_pages == {"index"}
    notebook_names = {path.name for path in (REPOSITORY / "notebooks").glob("*.ipynb")}
    assert set(re.findall(r"\.\./notebooks/([\w.]+)", read_page("index.md"))) == notebook_names


def test_relative_links_resolve_to_existing_files_and_headings():
    broken_links = []
    for path in [*MARKDOWN_PATHS, *(REPOSITORY / "notebooks").glob("*.ipynb")]:
        for file_name, anchor in LINK_PATTERN.findall(path.read_text(encoding="utf-8")):
            target = path.parent / file_name if file_name else path
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{path.name}: {file_name}#{anchor}")
    assert broken_links == []


def test_every_fl_name_in_the_manual_is_exported():
    text = "".join(path.read_text(encoding="utf-8") for path in MARKDOWN_PATHS)
    assert set(re.findall(r"\bfl\.(\w+)", text)) <= {*fl.__all__, "pipeline"}


def test_every_page_with_python_examples_is_run_by_a_test():
    test_sources = "".join(path.read_text("utf-8") for path in (REPOSITORY / "tests").rglob("test_*.py"))
    pages_with_examples = {
        path.name for path in DOCS.glob("*.md") if extract_code_blocks(path.name, "python")
    }
    assert pages_with_examples == set(re.findall(r'run_examples\("docs/([\w.-]+)"', test_sources))


def test_every_configuration_key_is_documented():
    text = read_page("configuration.md") + read_page("multi-frequency.md")
    for table in (schema.DataTable, schema.MaskingTable, schema.TheoryTable, schema.ModelTable):
        assert [key for key in table.model_fields if f"`{key}`" not in text] == []


def test_architecture_table_names_existing_definitions():
    rows = re.findall(r"\| `([\w/]+\.py)` \| `(\w+)` \|", read_page("architecture.md"))
    assert rows
    for module_path, name in rows:
        source = (REPOSITORY / "fieldlens" / module_path).read_text(encoding="utf-8")
        assert re.search(rf"^(def|class) {name}\b", source, re.MULTILINE), (module_path, name)


def test_conventions_example_builds_grid_with_negative_dx():
    assert run_examples("docs/conventions.md", fl=fl)["grid"].dx < 0


def test_clusters_example_sets_thread_count():
    try:
        run_examples("docs/clusters.md")
        assert fl.thread_count() == 4
    finally:
        fl.set_threads(None)


def test_files_example_reads_map_and_mask_on_same_patch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grid = fl.Grid((64, 64), (2.0, -2.0))
    grid = grid.replace(wcs=fl.patch_wcs(grid, centre_deg=(30, -20)))
    ones = fl.Map(np.ones(grid.shape), grid)
    fl.write_map("survey.fits", ones)
    fl.write_map("mask.fits", ones, unit=None)
    namespace = run_examples("docs/files.md", fl=fl)
    assert namespace["maps"].grid.shape == namespace["mask"].grid.shape == (160, 240)


@pytest.mark.long
def test_cmblensing_example_reconstructs_true_convergence():
    namespace = run_examples("docs/from-cmblensing.md")
    assert fl.correlation(namespace["kappa"], fl.kappa(namespace["truth"]["phi"]), [100, 800]) > 0.5


@pytest.mark.long
def test_first_steps_commands_recover_a_phi_and_convergence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    (data_keys,) = extract_code_blocks("first-steps.md", "toml")
    config_path = Path("analysis.toml")
    for command_line in "".join(extract_code_blocks("first-steps.md", "bash")).splitlines():
        assert main(shlex.split(command_line)[1:]) == 0, command_line
        if command_line.startswith("fieldlens init"):
            config_path.write_text(config_path.read_text().replace("[data]\n", f"[data]\n{data_keys}"))
    namespace = run_examples("docs/first-steps.md")
    assert abs(namespace["A_phi"].mean - 1) < 3 * namespace["A_phi"].sd
    mask = fl.read_mask("survey/mask.fits")
    true_kappa = fl.read_map("survey/true_kappa.fits")
    assert fl.correlation(mask * namespace["kappa"], mask * true_kappa, [100, 500]) > 0.5


@pytest.mark.long
def test_built_site_lists_every_public_name_and_command_and_loads_no_external_resource(tmp_path):
    pytest.importorskip("myst_parser", reason="needs the extra that `make docs` installs")
    subprocess.run([sys.executable, "-m", "sphinx", "--fail-on-warning", "-q", DOCS, tmp_path], check=True)
    documented_names = set(
        re.findall(r'id="fieldlens\.([\w.]+)"', (tmp_path / "api.html").read_text("utf-8"))
    )
    assert documented_names >= set(fl.__all__) - {"__version__"}
    assert documented_names >= {f"pipeline.{name}" for name in pipeline.__all__}
    assert documented_names >= {f"neural.{name}" for name in neural.__all__}
    command_reference = (tmp_path / "command-reference.html").read_text("utf-8")
    assert [name for name in load_commands() if f"fieldlens {name}" not in command_reference] == []
    external_resource = r"""(?:\bsrc=|<link[^>]*href=|url\(|@import )["']?(?:https?:)?//"""
    for path in [*tmp_path.glob("*.html"), *tmp_path.rglob("*.css")]:
        assert not re.search(external_resource, path.read_text("utf-8")), path

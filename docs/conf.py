"""The Sphinx configuration for ``make docs``, which also generates the API and command references."""

import logging
from pkgutil import resolve_name

import fieldlens
from fieldlens.cli import generate_command_reference

project = "fieldlens"
release = fieldlens.__version__
copyright = "The fieldlens developers"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
highlight_language = "none"

html_theme = "furo"
html_title = f"fieldlens {release}"
html_copy_source = False

autodoc_mock_imports = ["safetensors", "torch"]
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "signature"
maximum_signature_line_length = 90
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries = False

# ArviZ logs its import at the level INFO, which a dependency of the theme enables for all loggers.
logging.getLogger("arviz").setLevel(logging.WARNING)

# The heading on the API page of each package that defines names of ``fieldlens.__all__``.
PACKAGE_TITLES = {
    "fields": "Fields",
    "operators": "Operators",
    "lensing": "Lensing",
    "expressions": "Expressions",
    "model": "Posteriors",
    "instrument": "Surveys",
    "inference": "Inference",
    "theory": "Spectra and beams",
    "io": "Files",
    "projection": "Sky patches",
    "plotting": "Plotting",
    "runtime": "Workers",
    "backends": "Threads and devices",
    "errors": "Errors",
}
# The modules whose ``__all__`` is listed in full.
MODULE_TITLES = {"fieldlens.pipeline": "Commands as functions", "fieldlens.neural": "Neural estimators"}
# Public functions and classes outside ``fieldlens.__all__``.
ADDITIONAL_PATHS = (
    "fieldlens.instrument.channel.Channel",
    "fieldlens.plotting.maps.plot_field",
    "fieldlens.plotting.maps.plot_maps",
    "fieldlens.plotting.chains.plot_parameters",
    "fieldlens.plotting.corner.plot_corner",
    "fieldlens.plotting.spectra.plot_spectra",
    "fieldlens.plotting.spectra.plot_spectra_panels",
    "fieldlens.plotting.spectra.plot_amplitudes",
)


def format_directive(path):
    """Return the autodoc directive of a class or a function, which are told apart by the case of the name."""
    if path.rpartition(".")[2][0].isupper():
        return f".. autoclass:: {path}\n   :members:\n"
    return f".. autofunction:: {path}\n"


def generate_api_reference():
    """Return a section of autodoc directives for each package that defines public names."""
    paths_by_title = {title: [] for title in PACKAGE_TITLES.values()}
    exported_paths = [f"fieldlens.{name}" for name in fieldlens.__all__ if name != "__version__"]
    for path in [*exported_paths, *ADDITIONAL_PATHS]:
        package = resolve_name(path).__module__.split(".")[1]
        paths_by_title[PACKAGE_TITLES[package]].append(path)
    # automodule would omit the names that fieldlens.neural imports on first use.
    for module, title in MODULE_TITLES.items():
        paths_by_title[title] = [f"{module}.{name}" for name in resolve_name(module).__all__]
    sections = []
    for title, paths in paths_by_title.items():
        directives = "\n".join(format_directive(path) for path in paths)
        sections.append(f"\n## {title}\n\n```{{eval-rst}}\n{directives}```\n")
    return "".join(sections)


def append_generated_reference(app, page, source):
    """Append the generated text to the introduction of the API page and of the command reference."""
    if page == "api":
        source[0] += generate_api_reference()
    elif page == "command-reference":
        reference = generate_command_reference()
        # The page has its own title, and the theme supplies a table of contents.
        source[0] += reference[reference.index("\n## fieldlens ") :]


def escape_property_colons(app, member_type, name, member, options, lines):
    """Replace colons in a property's summary, since Napoleon parses the text before one as a type."""
    if member_type == "property" and lines:
        lines[0] = lines[0].replace(": ", " — ")


def setup(app):
    app.connect("autodoc-process-docstring", escape_property_colons, priority=400)
    app.connect("source-read", append_generated_reference)

"""Execute the notebooks given as arguments (default: all), and store their outputs in place."""

import base64
import io
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from PIL import Image


def quantize_png(encoded_png: str) -> str:
    """Convert a base64-encoded PNG to a 256-colour palette, which reduces its size to about a third."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded_png))).convert("RGB")
    quantized_image = image.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    buffer = io.BytesIO()
    quantized_image.save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def refresh_notebook(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as working_directory:
        resources = {"metadata": {"path": working_directory}}
        NotebookClient(notebook, resources=resources, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if "image/png" in output.get("data", ()):
                output.data["image/png"] = quantize_png(output.data["image/png"])
    notebook.metadata.pop("language_info", None)
    nbformat.write(notebook, path)


def main() -> None:
    requested_paths = [Path(argument) for argument in sys.argv[1:]]
    for path in requested_paths or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh_notebook(path)


if __name__ == "__main__":
    main()

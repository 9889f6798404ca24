import re
from pathlib import Path


def run_examples(page, **namespace):
    """Run the Python blocks of a page in order, and return the resulting namespace."""
    text = (Path(__file__).resolve().parents[1] / page).read_text(encoding="utf-8")
    namespace["__name__"] = "manual"
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    return namespace

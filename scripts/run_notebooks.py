"""Run notebooks from top to bottom, and fail on an error or a warning.

python scripts/run_notebooks.py [--write] [NOTEBOOK ...]
"""

import argparse
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
CELL_SECONDS = 600
LIVE_WIDGET = "application/vnd.jupyter.widget-view+json"


def run(path: Path) -> NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook, timeout=CELL_SECONDS, record_timing=False, store_widget_state=False
    ).execute(cwd=path.parent)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if is_worth_keeping(output, path)]
            for output in cell.outputs:
                # A widget dies with its kernel. Its still picture stays.
                output.get("data", {}).pop(LIVE_WIDGET, None)
    return notebook


def is_worth_keeping(output: NotebookNode, path: Path) -> bool:
    """Standard error holds progress bars, which are dropped, and warnings, which are faults."""
    if output.get("name") != "stderr":
        return True
    if "Warning" in output.text:
        sys.exit(f"{path.name} gave a warning:\n{output.text}")
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="all of notebooks/ by default")
    parser.add_argument("--write", action="store_true", help="save the new outputs in place")
    arguments = parser.parse_args()
    for path in arguments.notebooks or sorted(NOTEBOOKS.glob("*.ipynb")):
        start = time.perf_counter()
        notebook = run(path)
        if arguments.write:
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()

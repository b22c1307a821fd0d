"""Drive `vpcca.explore` in JupyterLab, in headless Chromium, as a user would.

    python scripts/drive_panel.py [--screenshots FOLDER]

It needs the playwright package, and ``chromium`` on the PATH or named by ``$CHROMIUM``.
"""

import argparse
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import Locator, Page, expect, sync_playwright

PATIENCE = 180  # seconds
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

DEEP = """\
import numpy as np, pyro, pyro.distributions as dist, torch, vpcca

rng = np.random.default_rng(0)
phi = 3 * np.eye(3)[rng.integers(3, size=500), :2] + 0.4 * rng.normal(size=(500, 2))
views = {v: phi @ rng.normal(size=(2, 8)) + 0.5 * rng.normal(size=(500, 8)) for v in ["a", "$b$"]}
fit = vpcca.DeepPCCA(2, 0, max_epochs=40, progress=False, random_state=0).fit(views)
panel = vpcca.explore(fit, views)
panel"""
SAME_FIT = """\
same = np.allclose(eval(panel.code).transform(views), panel.fit.transform(views), atol=1e-4)
print("the line makes the chosen fit:", same)"""
SPARSE = """\
mice = vpcca.datasets.nutrimouse().views
sparse = vpcca.SparsePCCA(progress=False, random_state=0).fit(mice)
vpcca.explore(sparse, mice)"""
ENDLESS = """\
endless = sparse.set_params(max_iter=10**6, method="nuts")
vpcca.explore(endless, mice)"""
ASLEEP = "import time; print('asleep'); time.sleep(1000)"
MEANWHILE = """\
def draws():
    torch.manual_seed(0)
    trace = pyro.poutine.trace(lambda: [pyro.sample(f"x{i}", dist.Normal(0, 1)) for i in range(99)])
    return {name: node["value"] for name, node in trace.get_trace().iter_stochastic_nodes()}

print("another cell is undisturbed:", draws() == draws() and len(draws()) == 99)"""
CELLS = DEEP, SAME_FIT, SPARSE, ENDLESS, MEANWHILE, ASLEEP


@contextmanager
def jupyter_lab(folder: Path) -> Iterator[str]:
    """Serve ``folder`` on a free local port, and give the address of its notebook."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", f"--port={port}"]
    command += ["--ip=127.0.0.1", "--ServerApp.port_retries=0", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly", "--log-level=ERROR"]
    own = {f"JUPYTER_{kind}_DIR": str(folder / f".{kind}") for kind in ("CONFIG", "RUNTIME")}
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | own | {"JUPYTER_TOKEN": token}
    ) as lab:
        try:
            deadline = time.monotonic() + PATIENCE
            while not list((folder / ".RUNTIME").glob("jpserver-*.json")):
                if lab.poll() is not None or time.monotonic() > deadline:
                    sys.exit("JupyterLab did not start.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/doc/tree/panel.ipynb?token={token}"
        finally:
            lab.terminate()


def run_cell(page: Page, number: int) -> Locator:
    """Run one cell, and give its output."""
    cell = page.locator(".jp-CodeCell").nth(number)
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    return cell.locator(".jp-OutputArea")


def wait_until_ready(panel: Locator, n_fits: int) -> None:
    expect(panel.get_by_role("img", name="Prior and posterior")).to_have_count(n_fits)
    expect(panel.get_by_text("Ready", exact=True)).to_be_visible()


def refit(panel: Locator) -> None:
    panel.get_by_role("button", name="Refit").click()


def drive(page: Page, screenshots: Path) -> None:
    def done(name: str, part: Locator) -> None:
        part.screenshot(path=screenshots / f"{name}.png")
        print("ok:", name.replace("_", " "), flush=True)

    expect(page.get_by_text("(ipykernel) | Idle")).to_be_visible()
    panel = run_cell(page, 0)
    wait_until_ready(panel, 1)
    done("opened", panel)

    sketch = panel.locator("polyline").last
    before = sketch.get_attribute("points") or ""
    panel.get_by_role("slider").first.press("ArrowLeft")
    expect(sketch).not_to_have_attribute("points", before)
    refit(panel)
    wait_until_ready(panel, 2)
    expect(panel.locator("code")).to_contain_text("fit.with_priors(phi=dist.StudentT(df=3.5,")
    done("moved_a_slider_and_refitted", panel)

    panel.get_by_label("Prior", exact=True).select_option("Gaussian mixture")
    expect(panel.get_by_text("n_components")).to_be_visible()
    refit(panel)
    wait_until_ready(panel, 3)
    assert len({image.get_attribute("src") for image in panel.locator("img").all()}) == 3
    expect(panel.locator("tr").last).to_contain_text("better")
    done("a_mixture_changed_the_plot_and_the_score", panel)

    output = run_cell(page, 1)
    expect(output).to_contain_text("the line makes the chosen fit: True")
    panel.get_by_label("Chosen fit").select_option("1")
    expect(panel.locator("code")).to_contain_text("StudentT")
    wait_until_ready(panel, 3)
    panel.get_by_label("Site").select_option("eps_$b$")
    expect(panel.get_by_label("Plot")).to_have_value("eps_$b$")
    wait_until_ready(panel, 3)
    done("chose_an_earlier_fit_and_another_site", panel)

    panel = run_cell(page, 2)
    wait_until_ready(panel, 1)
    refit(panel)
    wait_until_ready(panel, 2)
    expect(panel.locator("code")).to_contain_text("Horseshoe(scale=0.1)).fit(mice)")
    done("gave_the_sparse_model_a_horseshoe", panel)

    panel = run_cell(page, 3)
    wait_until_ready(panel, 1)
    refit(panel)
    progress = panel.get_by_text("Refitting: step")
    expect(progress).to_be_visible()
    expect(run_cell(page, 4)).to_contain_text("another cell is undisturbed: True")
    expect(output := run_cell(page, 5)).to_contain_text("asleep")
    page.get_by_title("Interrupt the kernel").first.click()
    expect(output).to_contain_text("KeyboardInterrupt")
    expect(progress).not_to_have_text(progress.inner_text())
    done("ran_and_interrupted_other_cells_during_a_fit", panel)

    panel.get_by_role("button", name="Stop").click()
    expect(panel.get_by_text("Stopped.")).to_be_visible()
    expect(panel.locator("img")).to_have_count(1)
    done("stopped_the_fit", panel)

    panel.get_by_label("Site").select_option("noise")
    expect(panel.get_by_label("Plot")).to_have_value("noise_genes")
    wait_until_ready(panel, 1)
    done("went_on_after_the_stop", panel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshots", type=Path, help="a folder for a picture of each step")
    screenshots = parser.parse_args().screenshots
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if chromium is None:
        sys.exit("Put chromium on the PATH, or set CHROMIUM to the browser's path.")
    expect.set_options(timeout=PATIENCE * 1000)

    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        (screenshots := screenshots or folder).mkdir(parents=True, exist_ok=True)
        cells = [nbformat.v4.new_code_cell(code) for code in CELLS]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(
            nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "panel.ipynb"
        )
        with jupyter_lab(folder) as address:
            browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
            page = browser.new_page(viewport={"width": 1200, "height": 2400})
            page.goto(address)
            try:
                drive(page, screenshots)
            finally:
                page.screenshot(path=screenshots / "whole_page.png")
                browser.close()


if __name__ == "__main__":
    main()

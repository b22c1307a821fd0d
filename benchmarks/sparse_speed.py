"""Time the sparse model beside mofapy2, cca-zoo's GFA and mofaflex, and compare their errors.

    python -m venv /tmp/peers && /tmp/peers/bin/pip install -r benchmarks/peers.txt
    python benchmarks/sparse_speed.py /tmp/peers/bin/python

Each fit runs in a process of its own, one after the other, with one thread.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sparse_cases import CASES, Case
from sparse_contenders import OURS, PEERS

WORKER = Path(__file__).with_name("sparse_contenders.py")
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}


def run(python: str, contender: str, case: Case, cap: float) -> tuple[float, float]:
    """Seconds and error. A fit that is stopped at ``cap`` seconds gives that time, and no error."""
    with tempfile.TemporaryDirectory() as folder:
        given, result, log = (Path(folder, name) for name in ("given.npz", "result.npz", "log"))
        np.savez(given, **case.given)
        with log.open("w") as output:
            command = [python, WORKER, contender, given, result]
            worker = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | ONE_THREAD
            )
        while worker.poll() is None and not result.exists():
            time.sleep(0.05)
        try:
            worker.wait(cap)
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()
            return cap, np.nan
        if worker.returncode:
            sys.exit(f"{contender} failed:\n{log.read_text()[-2000:]}")
        with np.load(result) as arrays:
            return float(arrays["seconds"]), case.error(dict(arrays))


def report(seconds: pd.DataFrame, errors: pd.DataFrame) -> None:
    peers = list(PEERS)
    summary = pd.DataFrame(
        {
            "speed-up": seconds[peers].min(axis=1) / seconds["default"],
            "error, % above the best peer": 100
            * (errors["default"] / errors[peers].min(axis=1) - 1),
            "horseshoe speed-up": seconds["mofaflex"] / seconds["horseshoe"],
            "horseshoe error, %": 100 * (errors["horseshoe"] / errors["mofaflex"] - 1),
        }
    )
    print("\nSeconds", seconds.round(3).to_string(), sep="\n")
    print(
        "\nError (NaN: stopped, so the time is a lower bound)",
        errors.round(4).to_string(),
        sep="\n",
    )
    print("", summary.round(2).to_string(), sep="\n")
    print(f"Geometric mean speed-up: {np.exp(np.log(summary['speed-up']).mean()):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peers", help="the Python of the peers' environment")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cap", type=float, default=420, help="seconds allowed to one fit")
    options = parser.parse_args()
    pythons = dict.fromkeys(OURS, sys.executable) | dict.fromkeys(PEERS, options.peers)
    seconds, errors = (pd.DataFrame(np.nan, options.cases, list(pythons)) for _ in range(2))
    for name in options.cases:
        case = CASES[name](0)
        for contender, python in pythons.items():
            took, error = run(python, contender, case, options.cap)
            seconds.loc[name, contender], errors.loc[name, contender] = took, error
            print(f"{name:12} {contender:12} {took:8.3f} s  error {error:.4f}", flush=True)
    report(seconds, errors)


if __name__ == "__main__":
    main()

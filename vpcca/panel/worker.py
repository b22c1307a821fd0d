"""A second Python process that does the panel's work.

Pyro's handler stack and parameter store, and torch's generator, belong to the whole process. A fit
on a thread would mix its sites and random numbers with those of any cell that ran meanwhile. A
process shares nothing, and can be stopped in the middle of any step.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import cloudpickle
import torch

from vpcca.panel import sending

Report = Callable[[str, float], None]  # what is being done, and the share of it that is done


class Stopped(Exception):
    """The user stopped the job."""


class Job:
    """Calls in a worker process, one after another, that another thread may stop."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._process: _Process | None = None
        self._stopped = False

    def call(self, task: Callable[..., Any], *arguments: Any) -> Any:
        """``task(report, *arguments)``. Its errors come back as `RuntimeError`."""
        request = sending.dumps((task, arguments))
        with self._lock:
            if self._stopped:
                raise Stopped
            process = self._process = _take()
        try:
            succeeded, result = process.ask(request, self._report)
        except (EOFError, OSError, pickle.UnpicklingError):
            process.kill()
            succeeded, result = False, f"The process that fits ended with status {process.wait()}."
        finally:
            with self._lock:
                self._process = None
            _give_back(process)
        if self._stopped:
            raise Stopped
        if not succeeded:
            raise RuntimeError(result)
        return result

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._process is not None:
                self._process.kill()
                self._process.wait()


def serve() -> None:
    """Answer requests from standard input, until the notebook's end closes it."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the user's code prints must not mix with the replies

    def reply(*message: Any) -> None:
        replies.write(cloudpickle.dumps(message))
        replies.flush()

    import_module("vpcca.panel.tasks")
    while True:
        try:
            sys.path, folder, n_threads, request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            os.chdir(folder)
            torch.set_num_threads(n_threads)
            task, arguments = pickle.loads(request)
            reply(True, task(lambda *progress: reply(None, progress), *arguments))
        except Exception as error:
            reply(False, f"{type(error).__name__}: {error}")
        request = task = arguments = None  # an idle process keeps no data


class _Process(subprocess.Popen):
    def __init__(self) -> None:
        super().__init__(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "MPLBACKEND": "agg"},
            start_new_session=True,  # interrupting another cell must not interrupt the fit
        )

    def ask(self, request: bytes, report: Report) -> tuple[bool, Any]:
        assert self.stdin is not None
        assert self.stdout is not None
        pickle.dump((sys.path, os.getcwd(), torch.get_num_threads(), request), self.stdin)
        self.stdin.flush()
        while True:
            succeeded, value = pickle.load(self.stdout)
            if succeeded is not None:
                return succeeded, value
            report(*value)

    def close(self) -> None:
        with suppress(BrokenPipeError), self:
            self.kill()


# Importing torch takes seconds, so all panels share one process that waits between jobs.
_spare: list[_Process] = []
_spare_lock = threading.Lock()


def _take() -> _Process:
    with _spare_lock:
        process = _spare.pop() if _spare else _Process()
    if process.poll() is None:
        return process
    process.close()
    return _Process()


def _give_back(process: _Process) -> None:
    with _spare_lock:
        if _spare or process.poll() is not None:
            process.close()
            _spare[:] = _spare or [_Process()]
        else:
            _spare.append(process)


@atexit.register
def _close_spare() -> None:
    while _spare:
        _spare.pop().close()

"""Run a task in a process of its own, so that its peak memory, its load time and its crashes are its own too."""

import json
import signal
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module

from bt_bench.case import Case, Record
from bt_runtime.errors import BtError, first_line


def apart(task: str, *cases: Case) -> Record:
    """`task` is `module.function`, which takes the cases. What goes wrong comes back under the key "error"."""
    command, given = [sys.executable, "-m", __spec__.name, task], json.dumps(list(map(asdict, cases)))
    child = subprocess.run(command, input=given, capture_output=True, text=True, errors="replace")
    if child.returncode:
        return {"error": failure(child)}
    return dict(json.loads(child.stdout.splitlines()[-1]))


def failure(child: "subprocess.CompletedProcess[str]") -> str:
    """Why a process failed, in one line."""
    if child.returncode == -signal.SIGKILL:
        return "it was killed, most likely for want of memory; try smaller batches"
    return (child.stderr.strip().splitlines() or [f"ended with status {child.returncode}"])[-1]


if __name__ == "__main__":
    _module, _function = sys.argv[1].rsplit(".", 1)
    _cases = [Case(**fields) for fields in json.load(sys.stdin)]
    try:
        print(json.dumps(getattr(import_module(f"bt_bench.{_module}"), _function)(*_cases)))
    except (BtError, MemoryError) as error:
        sys.exit(first_line(error))

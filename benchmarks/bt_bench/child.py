"""Run a task in a process of its own, so that its peak memory, its load time and its crashes are its own too."""

import json
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module

from bt_bench.case import Case, Record
from bt_runtime.errors import BtError, first_line


def apart(task: str, case: Case) -> Record:
    """`task` is `module.function`. What goes wrong comes back under the key "error"."""
    command = [sys.executable, "-m", __spec__.name, task]
    child = subprocess.run(command, input=json.dumps(asdict(case)), capture_output=True, text=True, errors="replace")
    if child.returncode:
        return {"error": (child.stderr.strip().splitlines() or [f"ended with status {child.returncode}"])[-1]}
    return dict(json.loads(child.stdout.splitlines()[-1]))


if __name__ == "__main__":
    _module, _function = sys.argv[1].rsplit(".", 1)
    try:
        print(json.dumps(getattr(import_module(f"bt_bench.{_module}"), _function)(Case(**json.load(sys.stdin)))))
    except (BtError, MemoryError) as error:
        sys.exit(first_line(error))

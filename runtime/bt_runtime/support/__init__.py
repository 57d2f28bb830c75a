"""What every stage needs of the system: safe files, text, threads and signals. It loads no large library."""

from bt_runtime.support.atomic import atomic_write, check_writable
from bt_runtime.support.stopping import Stop, stop_at_once
from bt_runtime.support.telemetry import silence_engines
from bt_runtime.support.text import aligned, csv_cell, printable
from bt_runtime.support.threads import default_threads, ordered_map, read_text, usable_cores

__all__ = [
    "Stop",
    "aligned",
    "atomic_write",
    "check_writable",
    "csv_cell",
    "default_threads",
    "ordered_map",
    "printable",
    "read_text",
    "silence_engines",
    "stop_at_once",
    "usable_cores",
]

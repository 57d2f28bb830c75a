"""The `bt` command, and what the other commands share with it."""

from bt_runtime.cli.command import (
    WRONG_CALL,
    add_command,
    add_engine_arguments,
    new_parser,
    positive,
    run_command,
    say,
    text_output,
)

__all__ = [
    "WRONG_CALL",
    "add_command",
    "add_engine_arguments",
    "new_parser",
    "positive",
    "run_command",
    "say",
    "text_output",
]

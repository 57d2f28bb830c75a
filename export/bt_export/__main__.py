"""Starts `bt-export`."""

import sys

from bt_runtime.support import stop_at_once


def main() -> int:
    stop_at_once()
    from bt_export.cli import main as cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())

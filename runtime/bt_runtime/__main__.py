"""Starts `bt`."""

import sys

from bt_runtime.stopping import stop_at_once


def main() -> int:
    stop_at_once()
    from bt_runtime import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())

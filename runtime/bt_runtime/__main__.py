"""Starts `bt`."""

import gc
import os
import sys

from bt_runtime.support import stop_at_once


def main() -> int:
    stop_at_once()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here needs its threads, which spin as they start
    # Modules live as long as the process. Searching them for garbage, as they load and at exit, takes 40 ms.
    gc.disable()
    from bt_runtime.cli import main as cli

    gc.freeze()
    gc.enable()
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())

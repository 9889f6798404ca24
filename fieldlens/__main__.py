"""The entry point of ``fieldlens`` and of ``python -m fieldlens``."""

import os
import signal


def main() -> int:
    """Import the command line and run it. Ctrl-C during the imports exits at once, with status 130."""
    # KeyboardInterrupt would print a traceback, and an extension module may turn it into an ImportError.
    previous_handler = signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    from fieldlens import cli

    signal.signal(signal.SIGINT, previous_handler)
    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())

"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

from __future__ import annotations

import logging
import os
import sys

from conversational.display import printable
from conversational.errors import ConversationalError, InvalidInputError


def main() -> None:
    """Exit with 0, with 1 if the work failed, or with 2 if the command was wrong."""
    from conversational.cli.app import app

    logging.basicConfig(format="warning: %(message)s")
    logging.getLogger("psycopg").setLevel(logging.CRITICAL)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="conversational")
    except ConversationalError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

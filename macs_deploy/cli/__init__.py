"""The command line. A command parses its arguments, calls one API function and prints."""

import gc
import io
import json
import logging
import sys
from typing import Annotated

import typer

import macs_deploy
from macs_core.progress import JsonLines, log
from macs_deploy.cli.commands import app
from macs_deploy.cli.output import USER_ERROR


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"macs-deploy {macs_deploy.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Membrane maps for electron microscopy, and the patches most worth annotating."""


def main() -> None:
    as_json, handler = "--json" in sys.argv, logging.StreamHandler()
    handler.setFormatter(JsonLines() if as_json else None)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not be valid UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    logging.getLogger("tifffile").disabled = True  # Our own error says what it would about a file.
    try:
        app(prog_name="macs-deploy")
    except (macs_deploy.MacsError, OSError) as error:
        log.error("Error: %s", error)
        if as_json:
            print(json.dumps({"error": str(error)}))
        sys.exit(USER_ERROR)
    finally:
        gc.freeze()  # Or exiting walks through every object of every library, several times.

"""Commands that keep a federation alive."""

from pathlib import Path
from typing import Annotated

import typer

import neurofed


def backup(
    state: Annotated[Path, typer.Option(metavar="DIR", help="The coordinator's state folder.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The archive to write, or - for standard output.")],
) -> None:
    """Back up a coordinator, while it runs."""
    neurofed.backup(state, out=out)
    if out != "-":
        print(f"Backed up {state} to {out}. It holds the CA's private key, so protect it as you do this machine.")


def restore(
    file: Annotated[str, typer.Argument(help="An archive from `neurofed backup`, or - for standard input.")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Restore a coordinator's state folder from a backup."""
    neurofed.restore(file, state=state)
    print(f"Restored {state}. Start a coordinator there, and repeat any `invite` or `revoke` since the backup.")

"""Commands that keep a federation alive."""

from pathlib import Path
from typing import Annotated

import typer

import neurofed
from neurofed.cli import options
from neurofed.cli.output import print_json, print_table


def doctor(
    state: Annotated[Path | None, typer.Option(metavar="DIR", help="A node's or coordinator's state folder.")] = None,
    invite: Annotated[
        str | None, typer.Option(metavar="FILE|TEXT", help="An invitation to try. It is not used up.")
    ] = None,
    login: options.Login = None,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Another address to try. It is not remembered.")
    ] = None,
    proxy: Annotated[str | None, typer.Option(metavar="URL", help="An HTTP CONNECT proxy to go through.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=600, help="Seconds to wait for each answer.")] = 10,
    as_json: options.Json = False,
) -> None:
    """Find out why this machine cannot take part, and what to do about it."""
    found = neurofed.doctor(state, invite=invite, login=login, coordinator=coordinator, proxy=proxy, timeout=timeout)
    if as_json:
        print_json(found)
    else:
        print_table(*((one.status.replace("fault", "FAULT"), one.check, one.message) for one in found.findings))
    if not found.healthy:
        raise typer.Exit(1)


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

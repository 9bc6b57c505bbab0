"""The `neurofed` command. Each subcommand calls the Python function of the same name."""

import io
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from neurofed.cli import atlas, data, federation, matching, stewarding, training, upkeep
from neurofed.cli.options import ConfigurableCommand
from neurofed_common.errors import NeuroFedError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for panel, commands in {
    "On one machine": (training.demo, training.local, training.predict, training.from_flightcase),
    "A site's data": (data.check, data.preprocess, atlas.extract),
    "Meta-matching": (matching.match, matching.match_sweep, matching.match_experiment),
    "Set up a federation": (
        federation.coordinator,
        federation.invite,
        federation.node,
        federation.login,
        federation.sites,
        federation.revoke,
    ),
    "Train across it": (training.run, training.runs, training.watch, training.fetch, training.cancel),
    "Stay in charge of a site": (
        stewarding.approve,
        stewarding.pause,
        stewarding.resume,
        stewarding.withdraw,
        stewarding.audit,
    ),
    "Look after it": (upkeep.doctor, upkeep.backup, upkeep.restore),
}.items():
    for command in commands:
        app.command(cls=ConfigurableCommand, rich_help_panel=panel)(command)
app.command("import", cls=ConfigurableCommand, rich_help_panel="A site's data")(atlas.import_connectomes)

maps = typer.Typer(no_args_is_help=True, help="Make, use and test maps between brain atlases.")
for verb in (atlas.fit, atlas.import_map, atlas.apply, atlas.show, atlas.experiment):
    maps.command(verb.__name__.removesuffix("_map"), cls=ConfigurableCommand)(verb)
app.add_typer(maps, name="atlas", rich_help_panel="On one machine")


def _show_version(asked: bool) -> None:
    if asked:
        print(version("neurofed"))
        raise typer.Exit


@app.callback()
def _top(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Federated learning for brain imaging: the model travels, and the scans stay where they are."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names have accents, whatever the locale
    # Unwind, so that temporary files go. As a container's first process, this would otherwise ignore SIGTERM.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:  # and not ignored, as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="neurofed")
    except NeuroFedError as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: this needs {error.name}, which is not installed. The coordinator's image only serves and "
            "administers: use the node's image, or a full install."
        )
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free disk space.")

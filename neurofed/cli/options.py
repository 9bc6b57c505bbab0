"""Options that several commands share, and the three places that any option can come from."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand, TyperOption

from neurofed_common.errors import NeuroFedError

OwnerState = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The coordinator's state folder, to act as its owner.")
]
Login = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A login kept elsewhere than in your configuration folder.")
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the model, the history and the report.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace another run's files in --out.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Metrics = Annotated[str, typer.Option(metavar="HOST:PORT", help="For /metrics, /healthz and /readyz, or `off`.")]
LogFormat = Annotated[Literal["text", "json"], typer.Option(help="The form of log lines.")]
MinSubjects = Annotated[int, typer.Option(min=2, help="The fewest people that any released figure may cover.")]
MissingValues = Annotated[str, typer.Option(metavar="N,N", help="Label values that mean missing, such as -9999.")]
RealValues = Annotated[str, typer.Option(metavar="N,N", help="Label values that look like codes but are real.")]
Select = Annotated[
    str,
    typer.Option(
        metavar="KEY=VALUE,...", help="Which of several scans to use, as in acq=mprage or derivative=fmriprep."
    ),
]
Maps = Annotated[
    list[Path] | None, typer.Option("--map", metavar="FILE", help="A map to the model's atlas, beyond its own.")
]

_CONFIG_HELP = "A YAML file of these options. Each can also be a variable: --config is NEUROFED_CONFIG."


def numbers(text: str, option: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise NeuroFedError(
            f"{option} is {text!r}. Give numbers with commas between, as in {option}=-9999,999."
        ) from None


def codes(missing_values: str, real_values: str) -> dict[str, Any]:
    return {
        "missing_values": numbers(missing_values, "--missing-values"),
        "real_values": numbers(real_values, "--real-values"),
    }


class ConfigurableCommand(TyperCommand):
    """Each option comes from the command line, or else its NEUROFED_* variable, or else the --config file."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._options = {
            option.opts[0].lstrip("-"): option for option in self.params if isinstance(option, TyperOption)
        }
        holder = typer.Typer(add_completion=False)  # Typer makes options only from a function's signature

        @holder.command()
        def _(config: Annotated[str, typer.Option(metavar="FILE", help=_CONFIG_HELP, is_eager=True)] = "") -> None: ...

        (config,) = typer.main.get_command(holder).params
        config.callback, config.expose_value = self._read_config, False
        self.params.append(config)
        for name, option in (*self._options.items(), ("config", config)):
            option.envvar = f"NEUROFED_{name.upper().replace('-', '_')}"
            if isinstance(option, TyperOption):
                option.show_envvar = False

    def _read_config(self, context: Any, _: Any, path: str | None) -> None:
        if not path:
            return
        from neurofed_common.text import read_yaml, suggest

        context.default_map = {}
        for key, value in read_yaml(Path(path)).items():
            if not (option := self._options.get(key.replace("_", "-"))):
                raise NeuroFedError(
                    f'{path}: `neurofed {self.name}` has no option "{key}". {suggest(key, self._options)}'
                )
            if isinstance(value, dict):
                value = [f"{name}={item}" for name, item in value.items()]
            values = [str(item) for item in value] if isinstance(value, list) else [os.path.expanduser(value)]  # noqa: PTH111
            context.default_map[option.name] = values if option.multiple else ",".join(values)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            print("", *getattr(interrupt, "__notes__", ()), sep="\n", file=sys.stderr)
            raise

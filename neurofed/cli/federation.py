"""Commands that set up a federation."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import neurofed
from neurofed import defaults
from neurofed.cli import options
from neurofed.cli.joining import for_site
from neurofed.cli.output import print_json, print_table

NewAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The coordinator's address from now on, if it has moved.")
]


def coordinator(
    state: Annotated[Path, typer.Option(metavar="DIR", help="Holds the CA, the members and the runs. Back it up.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The one port for sites and researchers.")
    ] = defaults.LISTEN,
    public_address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="What sites dial. By default, this machine's name and that port."),
    ] = None,
    certificate_lifetime: Annotated[
        str, typer.Option(metavar="TIME", help="Members renew after a third of this, and can be off for the rest.")
    ] = defaults.CERTIFICATE_LIFETIME,
    metrics: options.Metrics = defaults.METRICS,
    log_format: options.LogFormat = "text",
) -> None:
    """Run the federation's coordinator."""
    neurofed.coordinator(
        state,
        listen=listen,
        public_address=public_address,
        metrics=metrics,
        certificate_lifetime=certificate_lifetime,
        log_format=log_format,
    )


def invite(
    name: Annotated[str, typer.Argument(help="The name that the site or researcher will have.")],
    role: Annotated[Literal["site", "researcher"], typer.Option(help="What they will be.")] = "site",
    renew: Annotated[
        bool, typer.Option("--renew", help="For a member: give it a new key, as after an expiry.")
    ] = False,
    labels: Annotated[str, typer.Option(help="The labels in the command that is shown for the site.")] = "age",
    image: Annotated[str, typer.Option(help="The node's image in that command, as sites can pull it.")] = "",
    state: options.OwnerState = None,
    login: options.Login = None,
) -> None:
    """Print an invitation for a site or a researcher, and on standard error how to use it."""
    invitation = neurofed.invite(name, role=role, renew=renew, state=state, login=login)
    print(invitation)
    use = "Use it with:\n\n  neurofed login FILE\n"
    if invitation.startswith("neurofed-site-"):
        kept = "The site first removes its container, and keeps its volume or state folder. " * renew
        use = kept + for_site(name, invitation, labels, image)
    print(f"\nSend this privately. It works once, within seven days. {use}", file=sys.stderr)


def node(
    data: Annotated[Path, typer.Option(metavar="BIDS", help="The site's BIDS folder. It is only read.")],
    labels: Annotated[str, typer.Option(metavar="NAME[=COLUMN],...", help="The columns that researchers may use.")],
    state: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds the site's key, its split and a copy of its scans.")
    ],
    invite: Annotated[str | None, typer.Option(metavar="FILE|TEXT", help="The invitation, at the first start.")] = None,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="What the site allows, as YAML.")] = None,
    coordinator: NewAddress = None,
    proxy: Annotated[str | None, typer.Option(metavar="URL", help="An HTTP proxy. By default, https_proxy.")] = None,
    min_subjects: options.MinSubjects = defaults.MIN_SUBJECTS,
    missing_values: options.MissingValues = "",
    real_values: options.RealValues = "",
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads for training. By default, all cores.")] = None,
    select: options.Select = "",
    split_seed: Annotated[int | None, typer.Option(hidden=True)] = None,
    metrics: options.Metrics = "off",
    log_format: options.LogFormat = "text",
) -> None:
    """Run a site's node, beside its scans."""
    neurofed.node(
        data,
        labels=labels,
        state=state,
        invite=invite,
        policy=policy,
        coordinator=coordinator,
        proxy=proxy,
        min_subjects=min_subjects,
        select=select,
        threads=threads,
        split_seed=split_seed,
        metrics=metrics,
        log_format=log_format,
        **options.codes(missing_values, real_values),
    )


def login(
    invitation: Annotated[str, typer.Argument(help="A researcher's invitation, or a file that holds it.")],
    coordinator: NewAddress = None,
    login: options.Login = None,
) -> None:
    """Join a federation as a researcher."""
    print(f'Logged in as "{neurofed.login(invitation, login=login, coordinator=coordinator)}".')


def sites(as_json: options.Json = False, state: options.OwnerState = None, login: options.Login = None) -> None:
    """List the sites, and what each is doing."""
    found = neurofed.sites(state=state, login=login)
    if as_json:
        print_json(found)
    else:
        rows = ((site.name, site.state, site.activity or "", site.device or "") for site in found)
        print_table(("SITE", "STATE", "ACTIVITY", "DEVICE"), *rows)


def revoke(
    name: Annotated[str, typer.Argument(help="A site or a researcher.")],
    state: options.OwnerState = None,
    login: options.Login = None,
) -> None:
    """End a membership or an invitation at once."""
    neurofed.revoke(name, state=state, login=login)
    print(f'Revoked "{name}".')

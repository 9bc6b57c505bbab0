"""Commands for a site's steward."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

import neurofed
from neurofed.cli import options
from neurofed.cli.output import print_json

NodeState = Annotated[Path, typer.Option(metavar="DIR", help="The node's state folder.")]


def approve(
    state: NodeState,
    digest: Annotated[str, typer.Argument(help="The plan's digest. Leave it out to see what waits.")] = "",
    decline: Annotated[bool, typer.Option("--decline", help="Decline it, even if it was approved before.")] = False,
    every: Annotated[bool, typer.Option("--all", help="List the decided plans too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the plans that wait for this site's approval, or approve or decline one."""
    plans = neurofed.approve(digest, state=state, decline=decline, all=every)
    if as_json:
        return print_json(plans)
    for plan in plans:
        print(f"Plan {plan.digest}: {plan.decision}")
        for heading, text in plan.summary.items() if not digest else ():
            print(textwrap.fill(text, 110, initial_indent=f"  {heading:<14}", subsequent_indent=" " * 16))
        if plan.decision == "waiting":
            print(f"\nTo allow it: neurofed approve {plan.digest[:12]}    To refuse it, add --decline.\n")
    return None if plans else print("No plan waits for approval.")


def pause(state: NodeState) -> None:
    """Let no figures or weights leave this site, until `resume`."""
    neurofed.pause(state=state)
    print("Paused. `neurofed resume` lets the node go on.")


def resume(state: NodeState) -> None:
    """End a pause."""
    neurofed.resume(state=state)
    print("Resumed.")


def withdraw(
    participants: Annotated[list[str], typer.Argument(metavar="ID...", help="Whoever has withdrawn, as in sub-012.")],
    state: NodeState,
) -> None:
    """Delete the node's copies of some participants, and never use them again."""
    done = neurofed.withdraw(" ".join(participants), state=state)
    print(f"Withdrew {', '.join(done.people)}. The dataset is as it was, and so are the models that have left.")
    if done.deleted_reports:
        print(f"The site's report pages that named them are deleted, for: {', '.join(done.deleted_reports)}.")


def _answer(entry: dict[str, Any]) -> str:
    said, tensors = entry["said"], entry.get("tensors")
    what = [said["failure"].removeprefix("FAILURE_").replace("_", " ").lower()] if "failure" in said else []
    what += [name for name in said if name not in ("failure", "seconds")]
    what += [f"{tensors['bytes']:,} bytes of {'masked ' * tensors['masked']}weights"] if tensors else []
    step = f"{entry['task']} {entry['round'] or ''}".strip()
    return f"{entry['run']}, {step}, for {entry['researcher']}: {', '.join(what) or 'nothing but its time'}"


def _line(entry: dict[str, Any]) -> str:
    brief = (
        f"{k}: {v}" for k, v in entry.items() if k not in ("time", "event", "digest") and v and isinstance(v, str | int)
    )
    detail = _answer(entry) if entry["event"] == "sent" else ", ".join(brief)
    line = f"{entry['time'][:19].replace('T', ' ')}  {entry['event']}  {detail}".rstrip()
    return "".join(character if character.isprintable() else "?" for character in line)


def audit(
    state: Annotated[Path, typer.Option(metavar="DIR", help="The state folder of a node or a coordinator.")],
    run: Annotated[str, typer.Option(metavar="ID", help="Show only this run's entries.")] = "",
    expect: Annotated[
        str,
        typer.Option(metavar="DIGEST,...", help="Fail unless the log has these, as noted earlier or in result.json."),
    ] = "",
    as_json: options.Json = False,
) -> None:
    """Verify and show a site's log of what left, or the coordinator's of who did what. Times are UTC."""
    entries = neurofed.audit(state=state, run=run, expect=expect)
    if as_json:
        return print_json(entries)
    for entry in entries:
        print(_line(entry))
    last = f" The last of these {len(entries)} entries has the digest {entries[-1]['digest']}." if entries else ""
    return print(f"The log's chain is intact.{last}")

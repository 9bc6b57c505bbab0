"""A whole federation on one machine: real coordinator and node processes, over mutual TLS on loopback."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from neurofed import control, defaults
from neurofed.defaults import StrPath
from neurofed.party import Party
from neurofed.run_folder import require_free
from neurofed.site_cache import site_cache
from neurofed.submission import Submission
from neurofed_common.arms import POOL
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import OWNER_FILE
from neurofed_common.plan import Plan, parse_plan
from neurofed_common.text import check_member_name
from neurofed_node import machine
from neurofed_node.datasets.bids import parse_selection
from neurofed_node.recruitment import survey
from neurofed_node.settings import LabelSource, SiteSettings, parse_labels

if TYPE_CHECKING:
    from neurofed.results import RunResult

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class LocalFederation(ExitStack):
    """The federation's processes. If one of them ends, so does the run."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="neurofed-")))
        self.state = self.folder / "coordinator"
        self._environment = {"OPENBLAS_NUM_THREADS": str(threads)}
        self._run_id = ""
        self._ended: list[Party] = []
        self._start("coordinator", str(self.state))  # now, so that it starts while the sites are checked

    def open(self, sites: Mapping[str, SiteSettings]) -> Self:
        self._wait_until((self.state / OWNER_FILE).exists)
        for index, (name, settings) in enumerate(sites.items()):
            invitation, file = (self.folder / f"{index}.{kind}" for kind in ("invitation", "json"))
            file.write_bytes(settings.model_copy(update={"unattended": True}).model_dump_json().encode())
            invitation.write_text(control.invite(name, state=self.state))
            self._start(f'Site "{name}"', str(file), str(invitation))
        self._wait_until(lambda: all(site.state == "online" for site in control.sites(state=self.state)))
        return self

    def run(self, submission: Submission, **how: Any) -> "RunResult":
        """`how` is as for `watch`."""
        self._run_id = control.send(submission, self.state)
        try:
            self._require_alive()
            return control.watch(self._run_id, state=self.state, **how)
        except (KeyboardInterrupt, SystemExit, OSError):  # the last, from a terminal that has closed
            if how.get("out"):
                log.warning("Saving the best model so far.")
                with suppress(NeuroFedError):  # the federation ends with this process, so save what there is
                    control.cancel(self._run_id, state=self.state)
                    control.fetch(self._run_id, out=how["out"], overwrite=how["overwrite"], state=self.state)
                    log.warning("It is in %s.", how["out"])
            raise
        except NeuroFedError:
            self._require_alive()
            raise
        finally:
            self._run_id = ""

    def _start(self, name: str, *arguments: str) -> None:
        self.callback(Party(name, list(arguments), self._on_exit, self._environment).stop)

    def _on_exit(self, party: Party) -> None:
        self._ended.append(party)
        if party.name == "coordinator":
            (self.state / OWNER_FILE).unlink(missing_ok=True)  # so that nothing waits for it to come back
        elif self._run_id:
            with suppress(NeuroFedError):
                control.cancel(self._run_id, state=self.state)

    def _require_alive(self) -> None:
        for party in self._ended:
            raise NeuroFedError(f"{party.name}: " + ("\n".join(party.last_words) or "its process was killed."))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._require_alive()
            time.sleep(_POLL_SECONDS)


def _with_comparisons(plan: Plan, compare: str | Iterable[str]) -> Plan:
    asked = compare.replace(",", " ").split() if isinstance(compare, str) else compare
    return parse_plan(plan.model_dump() | {"compare": list(dict.fromkeys([*plan.compare, *asked]))}, "--compare")


def _seeded(submission: Submission, split_seed: int | None) -> Submission:
    if split_seed is not None and submission.split_seed not in (None, split_seed):
        raise NeuroFedError(
            f"The plan's `init` was trained with --split-seed {submission.split_seed}. "
            "Another would turn its training people into test people, so leave the option out."
        )
    return submission._replace(split_seed=split_seed or submission.split_seed or 0)


def local(
    plan: control.PlanSource,
    sites: Mapping[str, StrPath],
    *,
    out: StrPath,
    compare: str | Iterable[str] = (),
    split_seed: int | None = None,
    labels: str | Iterable[str] | None = None,
    select: str = "",
    min_subjects: int = defaults.MIN_SUBJECTS,
    missing_values: Iterable[float] = (),
    real_values: Iterable[float] = (),
    cache: StrPath | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> "RunResult":
    """Train a plan across BIDS folders, given by site name, and write the run's folder to `out`.

    Preprocessed scans and each site's own report are kept in `cache`, by default in the user's cache folder.
    """
    plan = _with_comparisons(control.as_plan(plan), compare)
    if not sites:
        raise NeuroFedError("There are no sites. Give --site NAME=FOLDER for each.")
    names = {check_member_name(name).casefold() for name in sites} - {POOL}
    if len(names) < len(sites) or len({Path(data).resolve() for data in sites.values()}) < len(sites):
        raise NeuroFedError("Two sites have the same name or the same folder. Give each its own.")
    require_free(Path(out), overwrite)
    submission, threads = _seeded(Submission.of(plan), split_seed), max(1, machine.cores() // len(sites))
    codes: dict[str, Any] = {"missing_values": tuple(missing_values), "real_values": tuple(real_values)}
    given = parse_labels(labels, **codes) if labels else ()
    unnamed = [name for name in plan.columns if name.casefold() not in {source.name.casefold() for source in given}]
    offered = (*given, *(LabelSource(name=name, column=name, **codes) for name in unnamed))

    with LocalFederation(threads) as federation:
        settings = {
            name: SiteSettings(
                data=Path(data).absolute(),
                state=federation.folder / str(index),
                labels=offered,
                min_subjects=min_subjects,
                selection=parse_selection(select),
                preprocessed=site_cache(data, cache) / "preprocessed",
                reports=site_cache(data, cache) / "reports",
                split_seed=submission.split_seed,
                lazy_torch=plan.model == "ridge",
                threads=threads,
                log_format="json",
            )
            for index, (name, data) in enumerate(sites.items())
        }
        for name, site in settings.items():
            try:
                survey(site)
            except NeuroFedError as error:
                raise NeuroFedError(f'Site "{name}": {error}') from None
        nodes = dict(settings)
        if "pooled" in plan.compare:
            members = tuple(
                site.state
                for name, site in settings.items()
                if name in (plan.sites or sites) and name not in plan.test_sites
            )
            pool = {"pool": members, "state": federation.folder / "pool", "threads": machine.cores()}
            nodes[POOL] = next(iter(settings.values())).model_copy(update=pool)
        result = federation.open(nodes).run(submission, out=out, overwrite=overwrite, progress=progress)
    for name in result.sites:
        log.log(
            logging.INFO if progress else logging.DEBUG,
            "What stays at %s: %s",
            name,
            settings[name].report_folder(result.run) / "report.html",
        )
    return result

"""The two verbs that serve until they are stopped."""

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from neurofed import defaults
from neurofed.defaults import StrPath
from neurofed_common.address import Address
from neurofed_common.allocator import tune_for_transfers
from neurofed_common.durations import seconds
from neurofed_common.errors import NeuroFedError
from neurofed_common.logs import LogFormat, configure_logs

if TYPE_CHECKING:
    from neurofed_node.settings import SiteSettings


def until_stopped(serving: Coroutine[None, None, None]) -> None:
    """SIGTERM and Ctrl-C both stop a server cleanly."""

    async def main() -> None:
        task = asyncio.create_task(serving)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    tune_for_transfers()
    asyncio.run(main())


def _metrics_address(metrics: str) -> Address | None:
    return None if metrics == "off" else Address.parse(metrics)


def _lifetime(text: str) -> timedelta:
    try:
        if 10 <= (length := seconds(text)) <= 3650 * 86_400:
            return timedelta(seconds=length)
    except ValueError as error:
        raise NeuroFedError(f"--certificate-lifetime: {error}") from None
    raise NeuroFedError("--certificate-lifetime must be from 10 s to 3650 d.")


def coordinator(
    state: StrPath,
    *,
    listen: str = defaults.LISTEN,
    public_address: str | None = None,
    metrics: str = defaults.METRICS,
    certificate_lifetime: str = defaults.CERTIFICATE_LIFETIME,
    log_format: LogFormat = "text",
) -> None:
    """Serve a federation until SIGTERM or Ctrl-C. The first start creates its CA in `state`."""
    from neurofed_coordinator.server import serve

    configure_logs(log_format)
    public = Address.parse(public_address) if public_address else None
    until_stopped(
        serve(Path(state), Address.parse(listen), public, _metrics_address(metrics), _lifetime(certificate_lifetime))
    )


def node(
    data: StrPath,
    *,
    labels: str | Iterable[str],
    state: StrPath,
    invite: StrPath | None = None,
    policy: StrPath | None = None,
    coordinator: str | None = None,
    proxy: str | None = None,
    min_subjects: int = defaults.MIN_SUBJECTS,
    missing_values: Iterable[float] = (),
    real_values: Iterable[float] = (),
    select: str = "",
    threads: int | None = None,
    split_seed: int | None = None,
    metrics: str = "off",
    log_format: LogFormat = "text",
) -> None:
    """Serve one site's BIDS folder until SIGTERM or Ctrl-C. Only the first start needs `invite`.

    `coordinator` is an address to use from now on, in place of the invitation's.
    """
    from neurofed_node.datasets.bids import parse_selection
    from neurofed_node.recruitment import survey
    from neurofed_node.settings import SiteSettings, parse_labels

    if Path(state).resolve().is_relative_to(Path(data).resolve()):
        raise NeuroFedError(f"{state} is inside the dataset, and would put the site's key there. Give another --state.")
    settings = SiteSettings(
        data=Path(data).absolute(),
        state=Path(state).absolute(),
        labels=parse_labels(labels, missing_values, real_values),
        min_subjects=min_subjects,
        selection=parse_selection(select),
        policy=Path(policy).absolute() if policy else None,
        threads=threads,
        split_seed=split_seed,
        log_format=log_format,
    )
    configure_logs(log_format)
    survey(settings)  # before enrolling, so that a mistake here does not use up the invitation
    serve_site(settings, None if invite is None else str(invite), metrics, coordinator, proxy)


def serve_site(
    settings: "SiteSettings",
    invitation: str | None,
    metrics: str = "off",
    address: str | None = None,
    proxy: str | None = None,
) -> None:
    from neurofed_node.server import serve

    configure_logs(settings.log_format)
    if settings.min_subjects < 2:
        raise NeuroFedError("--min-subjects must be at least 2: a figure over one person is that person's value.")
    until_stopped(serve(settings, invitation, _metrics_address(metrics), address=address, proxy=proxy))

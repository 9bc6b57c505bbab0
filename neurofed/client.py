"""A person's connection to the coordinator."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
from platformdirs import user_config_path

from neurofed.defaults import StrPath
from neurofed_common import link
from neurofed_common.enrolment import renew
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import OWNER_FILE, Credential, Role, lifetime, seconds_to_renewal
from neurofed_common.v1 import control_pb2 as pb
from neurofed_common.v1.control_pb2_grpc import ControlServiceStub

_RECONNECT_SECONDS = 0.5


def login_file(login: StrPath | None) -> Path:
    return Path(login) if login else user_config_path("neurofed") / "login.json"


def _credential(state: StrPath | None, login: StrPath | None) -> Credential:
    state = None if login else state  # NEUROFED_STATE may be set for a node on this machine
    path = Path(state, OWNER_FILE) if state else login_file(login)
    if path.exists():
        credential = Credential.load(path).routed(None, os.environ.get("NEUROFED_PROXY"))
        if credential.identity.role is Role.RESEARCHER and seconds_to_renewal(credential.parsed) < 0:
            with suppress(NeuroFedError, OSError):  # the call itself says what is wrong
                return renew(credential, path)
        return credential
    if state:
        raise NeuroFedError(f"No coordinator has started in {state}. Give --state the coordinator's own state folder.")
    raise NeuroFedError(
        "You are not logged in. Run `neurofed login INVITATION`, or give --state on the coordinator's machine."
    )


@contextmanager
def connect(state: StrPath | None, login: StrPath | None) -> Iterator[ControlServiceStub]:
    """As the owner, given the coordinator's state folder, and otherwise with the login."""
    credential = _credential(state, login)
    with link.channel(credential) as channel:
        try:
            yield ControlServiceStub(channel)
        except grpc.RpcError as error:
            raise link.translate(error, credential.address) from None
        except RuntimeError as error:
            # Ctrl-C can land while gRPC has let go of a lock, which it then fails to release.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise


def follow(
    run: str, state: StrPath | None, login: StrPath | None, on_outage: Callable[[], None]
) -> Iterator[pb.WatchRunResponse]:
    """Each change in a run until it ends. Once the coordinator has answered, its restarts are waited out."""
    seen, answered, failures = 0, False, 0
    while True:
        try:
            with connect(state, login) as stub:
                # It ends now and then, and connecting again renews the login.
                seconds = min(lifetime(_credential(state, login).parsed).total_seconds() / 3, 86_400)
                request = pb.WatchRunRequest(run=run, after_round=seen)
                for news in stub.WatchRun(request, metadata=link.METADATA, timeout=seconds):
                    run, seen, answered, failures = news.run.id, seen + len(news.rounds), True, 0
                    yield news
            return
        except link.UnreachableError:
            if not answered:
                raise
            if (failures := failures + 1) > 1:
                on_outage()
            time.sleep(_RECONNECT_SECONDS)

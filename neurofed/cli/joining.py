"""The line that a site pastes to join."""

import hashlib
import re
import shlex
from importlib.metadata import version


def for_site(name: str, invitation: str, labels: str, image: str) -> str:
    slug = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")
    # The same for a new invitation, so that the site keeps its volume, and with it its split.
    container = (
        f"neurofed-{slug}" if slug == name else f"neurofed-{slug}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    )
    line = [
        f"docker run --detach --name {container} --restart unless-stopped",
        "$(nvidia-smi -L >/dev/null 2>&1 && echo --gpus=all)",
        '--user "$(id -u):$(id -g)" --read-only --tmpfs /tmp --cap-drop ALL --security-opt no-new-privileges',
        f'--volume "$PWD":/data:ro --volume {container}:/state --env NEUROFED_INVITE={invitation}',
        shlex.join([image or f"neurofed-node:{version('neurofed')}", f"--labels={labels}"]),
    ]
    return (
        f"At the site, in its BIDS folder, run:\n\n  {' '.join(line)}\n\n"
        f"Or, without Docker:\n\n  neurofed node --invite FILE --data BIDS --labels {shlex.quote(labels)} --state DIR\n"
    )

"""Podman and friends, inside the network namespace that tests/deploy/run makes."""

import json
import os
import subprocess
import urllib.request
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "k8s" / "neurofed"
NODE_MODULES = ROOT / ".deploy" / "npm"
VERSION = version("neurofed")
COORDINATOR_IMAGE, NODE_IMAGE = f"neurofed-coordinator:{VERSION}", f"neurofed-node:{VERSION}"
HARDENED = "--read-only", "--tmpfs=/tmp", "--cap-drop=ALL", "--security-opt=no-new-privileges"
GATEWAY = "10.88.0.1"  # this namespace's own address on podman's bridge


def attempt(*command, env=None, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=500, env=os.environ | (env or {}), **options
    )


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def inspect(name):
    return json.loads(run("podman", "inspect", name))[0]


def logs(container):
    done = attempt("podman", "logs", container)
    return done.stdout + done.stderr


def ask(container, *arguments):
    """A listing from the coordinator in this container, or nothing while it is starting."""
    return json.loads(attempt("podman", "exec", container, "neurofed", *arguments, "--json").stdout or "[]")


def get(url):
    """The page, or None while nothing serves it."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20) as response:
            return response.read().decode()
    except OSError:
        return None


def remove_everything():
    """In the tests' own storage, which holds nothing of the user's."""
    run("podman", "pod", "rm", "--all", "--force", "--time=0")
    run("podman", "rm", "--all", "--force", "--time=0")
    run("podman", "volume", "rm", "--all", "--force")
    run("podman", "network", "prune", "--force")

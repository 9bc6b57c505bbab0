"""Seconds for each command and its Python twin, on synthetic inputs of a usual size and of ten times that.

A command's time holds the interpreter's start and its imports. The twin's is in a process that has them already.
The ratio is ten over the worst growth, counted from at least 0.2 s. At 1 or more, nothing outgrows its job.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from itertools import count

import numpy as np

import neurofed
from neurofed.synthetic.connectomes import SyntheticPeople
from rig import ENVIRONMENT, rigged, write_weights

EDGES = {"name": "edges", "input": {"modality": "connectome", "atlas": "fine"}, "label": "age", "model": "ridge"}
SCANS = {"name": "scans", "label": "age", "model": "morphometry", "rounds": 1}
SCANS["input"] = {"modality": "T1w", "preprocess": "none", "voxel_mm": 5, "shape": [32, 40, 32]}
COMMANDS = {"import_connectomes": "import", "fit": "atlas fit", "apply": "atlas apply"}


def timed(action):
    started = time.perf_counter()
    action()
    return round(time.perf_counter() - started, 2)


def command(*words):
    subprocess.run([sys.executable, "-m", "neurofed", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


class Stopwatch:
    """Each call gets a new cache, and a new path for the option that `writes` names."""

    def __init__(self, folder):
        self.found, self._paths = {}, (folder / f"out-{number}" for number in count())

    def __call__(self, function, *arguments, writes=("", ""), note="", **options):
        def fresh():
            os.environ["XDG_CACHE_HOME"] = str(next(self._paths))
            return options | ({writes[0]: next(self._paths).with_suffix(writes[1])} if writes[0] else {})

        name, words = COMMANDS.get(function.__name__, function.__name__), []
        for argument in arguments:
            if isinstance(argument, dict):
                words += [f"--site={site}={data}" for site, data in argument.items()]
            else:
                words += argument if isinstance(argument, list) else [argument]
        for key, value in fresh().items():
            words.append(value if (name, key) == ("preprocess", "out") else f"--{key}={value}")
        seconds, given = timed(partial(command, *name.split(), *words)), fresh()
        self.note(name + note, seconds, timed(partial(function, *arguments, **given)))
        return given.get(writes[0])

    def note(self, name, *seconds):
        print(name, *seconds, file=sys.stderr, flush=True)
        self.found[name] = seconds


def copies(source, folder, people):
    """The source's scans again and again, under new names."""
    scans, rng = sorted(source.glob("sub-*/anat/*.nii.gz")), np.random.default_rng(0)
    for index in range(people):
        (folder / f"sub-{index}" / "anat").mkdir(parents=True)
        shutil.copy(scans[index % len(scans)], folder / f"sub-{index}" / "anat" / f"sub-{index}_T1w.nii.gz")
    shutil.copy(source / "dataset_description.json", folder)
    rows = "".join(f"sub-{index}\t{rng.uniform(20, 80):.1f}\n" for index in range(people))
    (folder / "participants.tsv").write_text("participant_id\tage\n" + rows)
    return folder


def connectomes(time_it, folder, scale):
    world, numbers, fine = SyntheticPeople(), count(), {"fine": 100}

    def cohort(name, people, atlases=fine):
        return world.write(folder / name, [next(numbers) for _ in range(people * scale)], atlases)

    sites = {name: cohort(name, 150) for name in "abc"}
    (plan := folder / "edges.yaml").write_text(json.dumps(EDGES))
    run = time_it(neurofed.local, plan, sites, writes=("out", ""), note=", 3 × 150 connectomes")
    time_it(neurofed.predict, run, sites["a"], writes=("out", ".tsv"), note=", 150 connectomes")
    time_it(neurofed.match, run, cohort("study", 50), label="p01", writes=("out", ""), note=", 50 people")
    files = sorted(sites["a"].glob("sub-*/func/*.tsv"))
    time_it(neurofed.import_connectomes, files, atlas="fine", writes=("out", ""), note=", 150 files")
    reference = cohort("reference", 100, fine | {"coarse": 40})
    how = {"source": "fine", "target": "coarse", "writes": ("out", ".map")}
    fitted = time_it(neurofed.atlas.fit, data=reference, note=", 100 people", **how)
    time_it(neurofed.atlas.apply, fitted, files[0], writes=("out", ".tsv"))


def scans(time_it, rig, scale):
    source = neurofed.demo_sites(rig.folder / "demo")["north"]
    time_it(neurofed.check, copies(source, rig.folder / "many", 1000 * scale), label="age", note=", 1,000 scans")
    time_it(neurofed.preprocess, copies(source, rig.folder / "raw", 2 * scale), writes=("out", ""), note=", 2 scans")
    data, out = copies(source, rig.folder / "site", 250 * scale), rig.folder / "model"
    invitation = neurofed.invite("real", state=rig.state)
    options = f"--invite={invitation}", f"--data={data}", f"--state={rig.folder / 'real'}", "--labels=age"

    for name in ("cold", "warm"):
        started, log = time.perf_counter(), rig.folder / f"{name}.log"
        node = rig.start(name, sys.executable, "-m", "neurofed", "node", *options, "--metrics=off")
        run = neurofed.submit(SCANS | {"sites": ["real"]}, state=rig.state)
        rig.wait(lambda log=log: " Using " in log.read_text(), 0.05)
        time_it.note(f"{name} node, until its cohort of 250 scans is ready", round(time.perf_counter() - started, 2))
        neurofed.watch(run, out=out, state=rig.state, overwrite=True, progress=False)
        node.terminate()
        node.wait()
    time_it(neurofed.predict, out, data, writes=("out", ".tsv"), note=", 250 scans")


def control(time_it, rig, scale):
    time_it.note("--help", timed(partial(command, "--help")))
    time_it.note("coordinator, until it is ready", timed(rig.start_coordinator))
    rig.start_sites(2, write_weights(rig.folder / "weights.npz", 1))
    for index in range(10 * scale):
        neurofed.invite(f"invited-{index}", state=rig.state)
    rig.train(30 * scale)
    for function in (neurofed.runs, neurofed.sites, neurofed.audit):
        time_it(function, state=rig.state)
    time_it(neurofed.fetch, state=rig.state, writes=("out", ""), note=", 30 rounds")
    archive = time_it(neurofed.backup, state=rig.state, writes=("out", ".tar"))
    time_it(neurofed.restore, archive, writes=("state", ""))


def main():
    os.environ |= {"no_proxy": ENVIRONMENT["no_proxy"]}
    sizes = []
    for scale in (1, 10):
        with rigged() as rig:
            time_it = Stopwatch(rig.folder)
            control(time_it, rig, scale)
            scans(time_it, rig, scale)
            connectomes(time_it, rig.folder, scale)
        sizes.append(time_it.found)
    found = {name: {"usual": sizes[0][name], "tenfold": sizes[1][name]} for name in sizes[0]}
    growth = max(large[-1] / max(sizes[0][name][-1], 0.2) for name, large in sizes[1].items())
    print(json.dumps({"ratio": round(10 / growth, 2), **found}, ensure_ascii=False))


if __name__ == "__main__":
    main()

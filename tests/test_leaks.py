"""Marked IDs, paths and labels at real sites, through every workflow and failure. None may reach the coordinator."""

import shutil
import struct
import sys

import numpy as np
import pytest

import neurofed
from neurofed.client import follow
from neurofed.synthetic.connectomes import SyntheticPeople
from neurofed_common.files import stamp
from support import light_node
from support.datasets import head, image, plan, write_scan
from support.federation import Federation

MARK = "MARKED"
AGES = {site: np.random.default_rng(seed).uniform(20, 80, 70).round(7).tolist() for seed, site in enumerate("abc")}
CONNECTOMES = {"modality": "connectome", "atlas": "fine"}
MASKED = {"secure_aggregation": True}


def write_marked(root, site):
    SyntheticPeople().write(root, range(70), {"coarse": 12} if site == "c" else {"fine": 16})
    rows = ["participant_id\tage\tsex\tgroup\tnotes\n"]
    for index, age in enumerate(AGES[site]):
        person = f"sub-{MARK}{site}{index}"
        for file in (root / f"sub-{index:05}").rename(root / person).glob("func/*"):
            file.rename(file.with_name(file.name.replace(f"sub-{index:05}", person)))
        write_scan(root, person, image(head(age, index)))
        rows.append(f"{person}\t{age}\t{'FM'[index % 2]}\t{'old' if age > 50 else 'young'}\t{MARK} note {index}\n")
    (root / "participants.tsv").write_text("".join(rows))
    for file in root.glob(f"sub-{MARK}{site}0/*/*"):
        file.write_text(f"{MARK} is no scan")


class Tapped(Federation):
    program = (sys.executable, "-m", "support.tapped")

    def train(self, out, decline=False, **keys):
        """The stewards decide on whatever waits."""
        run = neurofed.submit(plan(**keys), state=self.state)
        for news in follow(run, self.state, None, lambda: None):
            for state in (self.folder / site.name / "state" for site in news.waiting_for if site.trouble):
                for waiting in neurofed.approve(state=state):
                    neurofed.approve(waiting.digest, state=state, decline=decline)
        return neurofed.watch(run, out=out, state=self.state, progress=False)


@pytest.fixture(scope="module")
def tapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaks")
    SyntheticPeople().write(folder / "reference", range(100, 130), {"coarse": 12, "fine": 16})
    neurofed.atlas.fit(folder / "reference", source="coarse", target="fine", out=folder / "coarse.map")
    with Tapped(folder) as federation:
        for site in AGES:
            write_marked(data := folder / f"{MARK}-folder-{site}", site)
            federation.start(site, light_node.command(federation._invited(site), data, "age,sex,group,notes"))
        federation.wait_online(*AGES)
        federation.searched = set()
        yield federation


def leaks(federation):
    """Labels are looked for as text and as doubles. Four bytes would match some weight by chance."""
    ages = [age for site in AGES.values() for age in site]
    marks = [struct.pack("d", value) for age in ages for value in (age, np.float32(age))]
    marks = np.sort(np.frombuffer(b"".join(marks + [f"{age:.7f}"[:8].encode() for age in ages]), np.uint64))
    (federation.folder / "received-metrics").write_text(federation.http("/metrics"))
    found = []
    for path in [
        *federation.folder.glob("received-*"),
        federation.folder / "coordinator.log",
        *federation.state.rglob("*"),
    ]:
        if path.is_file() and (path, stamp(path)) not in federation.searched:
            federation.searched.add((path, stamp(path)))
            content = path.read_bytes() + bytes(8)
            words = np.ndarray(len(content) - 7, np.uint64, content, strides=1)
            words = words[np.isin(words & 0xFFFF, marks & 0xFFFF, kind="table")]
            found += [path.name] * bool(MARK.encode() in content or np.isin(words, marks).any())
    return found


def test_scans_with_comparisons_classes_and_conditions(tapped, tmp_path):
    keys = {"label": ["age", "group"], "classes": {"group": ["young", "old"]}, "test_sites": "c"}
    tapped.train(tmp_path / "all", model="ridge", compare=["single", "demographics", "fine-tuned"], **keys)
    tapped.train(tmp_path / "women", model="ridge", where={"sex": "F"}, sites=["a"])
    assert MARK in tapped.log("a"), "the site's own log names whom it skipped"
    assert not leaks(tapped)


def test_masks_give_the_plain_result_across_atlases(tapped, tmp_path):
    keys = {"input": CONNECTOMES | {"maps": str(tapped.folder / "coarse.map")}, "model": "ridge"}
    plain, masked = tapped.train(tmp_path / "plain", **keys), tapped.train(tmp_path / "masked", privacy=MASKED, **keys)
    assert masked.test.mae == pytest.approx(plain.test.mae, abs=0.011)
    assert not leaks(tapped)


def test_networks_transfer_and_differential_privacy(tapped, tmp_path):
    tapped.train(tmp_path / "first", protocol="flightcase", rounds=1, sites=["a"])
    keys = {"init": str(tmp_path / "first"), "transfer": "shallow", "privacy": {"epsilon": 2}}
    assert 1.98 < tapped.train(tmp_path / "head", sites=["a"], **keys).privacy.epsilon["a"] <= 2
    assert "ε does not cover" in (tmp_path / "head" / "report.html").read_text()

    (tapped.folder / "a" / "policy.yaml").write_text("epsilon: 3.5")
    keys = {"input": CONNECTOMES, "model": "mlp", "sites": ["a"], "privacy": {"epsilon": 2}}
    assert tapped.train(tmp_path / "mlp", **keys).rounds == 2
    with pytest.raises(neurofed.NeuroFedError, match="too little privacy budget"):
        tapped.train(tmp_path / "spent", **keys)
    (tapped.folder / "a" / "policy.yaml").write_text("format: 1")
    assert not leaks(tapped)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": "iq"}, "does not offer a column"),
        ({"label": "notes"}, "cannot read its labels"),
        ({"label": "notes", "classes": ["x", "y"]}, "labels|too few"),
        ({"where": {"age": {"max": 21}}}, "too few people"),
        ({"input": CONNECTOMES | {"atlas": "other"}}, "no map from coarse"),
        ({"input": CONNECTOMES | {"kind": "structural"}}, "cannot read its scans"),
        ({"model": "plugin:absent"}, "does not have the plan's model"),
    ],
)
def test_failures(tapped, tmp_path, keys, message):
    with pytest.raises(neurofed.NeuroFedError, match=message):
        tapped.train(tmp_path, **{"model": "ridge", "sites": ["c"]} | keys)
    assert not leaks(tapped)


def test_a_broken_table_a_broken_disk_a_withdrawal_and_a_declined_plan(tapped, tmp_path):
    data, state, keys = (
        tapped.folder / f"{MARK}-folder-b",
        tapped.folder / "b" / "state",
        {"model": "ridge", "sites": "b"},
    )
    whole = (data / "participants.tsv").read_text()
    (data / "participants.tsv").write_text(whole.replace("participant_id", MARK))
    with pytest.raises(neurofed.NeuroFedError, match="cannot read its labels"):
        tapped.train(tmp_path, **keys)
    (data / "participants.tsv").write_text(whole)

    shutil.rmtree(state / "volumes")
    (state / "volumes").touch()
    with pytest.raises(neurofed.NeuroFedError, match="cannot read or write its state folder"):
        tapped.train(tmp_path, **keys)
    (state / "volumes").unlink()

    neurofed.withdraw(f"sub-{MARK}b5", state=state)
    with pytest.raises(neurofed.NeuroFedError, match="declined"):
        tapped.train(tmp_path, decline=True, **keys)
    assert not leaks(tapped)


def test_the_search_would_find_a_leak(tapped):
    neurofed.cancel(neurofed.submit(plan(name=f"aged {AGES['a'][3]}"), state=tapped.state), state=tapped.state)
    assert {"received-SubmitRun", "audit.jsonl", "coordinator.sqlite-wal"} <= set(leaks(tapped))
    neurofed.invite(MARK, state=tapped.state)
    assert {"coordinator.log", "received-metrics"} <= set(leaks(tapped))
    assert {path.name[9:] for path in tapped.folder.glob("received-*")} >= {"Attend", "Deliver", "Upload", "Enrol"}

"""`neurofed check`, on a folder with every kind of trouble."""

import json

import numpy as np
import pytest
import yaml

import neurofed
from support.datasets import head, image, plan, write_scan, write_site
from support.federation import cli


@pytest.fixture
def untidy(tmp_path):
    root = tmp_path / "étude 1"
    ages = write_site(root, 40)
    write_scan(root, "sub-000", image(np.stack([head()] * 2, -1)))
    write_scan(root, "sub-001", image(np.zeros_like(head())))
    write_scan(root, "sub-002", image(np.where(head() > 125, np.nan, head())))
    write_scan(root, "sub-003", entities="run-2")
    (link := write_scan(root, "sub-004")).unlink()
    link.symlink_to("../../.git/annex/objects/gone")
    write_scan(root, "sub-005").unlink()
    write_scan(root / "sourcedata", "sub-900")
    table = (root / "participants.tsv").read_text()
    for person, cell in (("sub-006", "n/a"), ("sub-007", "89+")):
        table = table.replace(f"{person}\t{ages[person]}", f"{person}\t{cell}")
    (root / "participants.tsv").write_text(table)
    ages["sub-007"] = 89
    return root, {person: age for person, age in ages.items() if int(person[4:]) not in (0, 1, 4, 5, 6)}


def test_it_says_who_is_used_who_is_skipped_and_why_and_writes_nothing(untidy):
    root, ages = untidy
    files = set(root.parent.rglob("*"))
    found = json.loads(cli("check", root, "--label", "age", "--json").stdout)

    assert (found["subjects"], found["scans"], found["label"]["n"]) == (35, 35, 35)
    assert found["label"]["mean"] == pytest.approx(np.mean(list(ages.values())))
    reasons = {one["subject"]: one["reason"] for one in found["excluded"] + found["notes"]}
    phrases = "not one 3D", "blank", "NaN", "is used, of 2", "datalad get", "no T1w scan", "no age", "lower bound"
    assert sorted(reasons) == [f"sub-00{index}" for index in range(8)]
    assert all(phrase in reasons[f"sub-00{index}"] for index, phrase in enumerate(phrases))
    assert "sub-" not in json.dumps(found["leaves"])
    assert set(root.parent.rglob("*")) == files
    assert "What would leave the site" in cli("check", root, "--label", "age").stdout


def test_a_run_uses_the_very_people_that_it_foretold(untidy, tmp_path):
    recipe = plan(model="ridge", where={"age": {"max": 75}})
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(recipe))
    found = neurofed.check(untidy[0], plan=tmp_path / "plan.yaml")
    result = neurofed.local(recipe, {"a": untidy[0]}, out=tmp_path / "run", progress=False)

    assert found.scans == sum(age <= 75 for age in untidy[1].values())
    assert result.sites["a"].cohort.model_dump(exclude_none=True).items() <= found.leaves.items()


def test_a_site_with_little_or_nothing_usable_says_so_loudly(untidy):
    root = untidy[0]
    (root / "participants.tsv").write_text("participant_id\tage\nsub-010\t30\n")
    assert "WARNING: Most scans were skipped: only 1 of 40" in cli("check", root, "--label", "age").stderr
    (root / "participants.tsv").write_text("participant_id\tage\nsub-000\t30\n")
    done = cli("check", root, "--label", "age")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "Error: No scan can be used.")


def test_fmriprep_output_is_selectable_and_has_its_parents_labels(tmp_path):
    ages = write_site(tmp_path, 3)
    for person in ("sub-000", "sub-001"):
        write_scan(tmp_path / "derivatives/fmriprep", person, entities="space-MNI152NLin2009cAsym_desc-preproc")
    write_scan(tmp_path / "derivatives/fmriprep", "sub-000", entities="desc-preproc")

    native = neurofed.check(tmp_path / "derivatives/fmriprep", label="age")
    assert (native.label.mean, native.excluded[0].subject) == (ages["sub-000"], "sub-001")
    assert "template's space" in native.excluded[0].reason
    assert neurofed.check(tmp_path, label="age", select="derivative=fmriprep,space=MNI152NLin2009cAsym").scans == 2

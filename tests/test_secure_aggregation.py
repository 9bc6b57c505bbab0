"""Masked sums: their arithmetic, what one upload shows, and whole runs."""

import json
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy import stats

import neurofed
from neurofed_common import fixed_point, scores, sums
from neurofed_common.errors import SiteError
from neurofed_common.identity import Identity, Role, fingerprint
from neurofed_common.plan import parse_plan
from neurofed_common.tensors import Tensors
from neurofed_common.v1.node_pb2 import Assignment, DeliverRequest
from neurofed_common.v1.task_pb2 import LabelScale, Masking, Result, Task
from neurofed_coordinator import secure_sum
from neurofed_coordinator.authority import Authority
from neurofed_node import release
from neurofed_node.datasets.cohort import Example
from neurofed_node.masking import MaskedAnswer
from support.datasets import plan
from support.federation import wait_for
from support.scripted import HUGE_COUNTER

MASKED = {"privacy": {"secure_aggregation": True}}
TRAIN = Task(train={"round": 1})


class Sum:
    """The three exchanges of one step, with no network between."""

    def __init__(self, folder, model, updates, scans):
        self.folder, self.model, self.authority = folder, model, Authority.create(folder / "ca.pem")
        self.sites = [f"site{index:02}" for index in range(len(updates))]
        self.plan = parse_plan(plan(sites=self.sites, **MASKED))
        self.credentials = [self.certify(site) for site in self.sites]
        self.answers = [self.answer(*each) for each in zip(self.sites, updates, scans, strict=True)]
        self.keys = [answer.offer(own).key for answer, own in self.pairs()]

    def certify(self, site):
        return self.authority.credential(Identity(site, Role.SITE), "localhost:1", timedelta(days=1))

    def answer(self, name, update, scans, step="step"):
        asked = Assignment(step_id=step, plan=self.plan.model_dump_json(), task=TRAIN)
        result = DeliverRequest(result={"training": {"scans": scans, "error": 1}}, tensors=update.manifest)
        return MaskedAnswer(asked, result, self.model, update, self.folder / name)

    def pairs(self):
        return zip(self.answers, self.credentials, strict=True)

    def uploads(self):
        figures = [answer.figures(Masking(keys=self.keys), own, None) for answer, own in self.pairs()]
        count, self.figures = len(self.model.layout.specs), figures
        _, (self.weight, *self.peaks) = secure_sum.open_figures(self.plan, TRAIN, count, dict(enumerate(figures)))
        return [answer.tensors(Masking(keys=self.keys, peaks=self.peaks), own, None) for answer, own in self.pairs()]

    def mean(self, uploads):
        paths = [self.folder / f"{index}.upload" for index in range(len(uploads))]
        for path, upload in zip(paths, uploads, strict=True):
            upload.payload.tofile(path)
        return secure_sum.open_mean(self.model, paths, self.weight, self.peaks)


def moved(rng, model, size):
    arrays = model.arrays()
    return Tensors.pack(
        arrays
        | {
            name: (arrays[name] + size * rng.standard_t(2, arrays[name].shape)).astype(arrays[name].dtype)
            for name in "xy"
        }
    )


@settings(max_examples=12)
@given(st.integers(3, 30), st.integers(-8, 6), st.integers(0, 99))
def test_a_masked_mean_is_the_plain_one_within_the_stated_error(tmp_path_factory, sites, exponent, seed):
    rng = np.random.default_rng(seed)
    model = Tensors.pack({"x": np.zeros(70_000), "y": rng.normal(size=(3, 5)).astype("f4"), "still": np.ones(4, "f4")})
    updates, scans = [moved(rng, model, 10.0**exponent) for _ in range(sites)], rng.integers(5, 3000, sites)
    exchange = Sum(tmp_path_factory.mktemp("sum"), model, updates, scans.tolist())

    mean = exchange.mean(exchange.uploads()).arrays()

    for name, before in model.arrays().items():
        stack = np.stack([update.arrays()[name].astype(float) for update in updates])
        largest = np.abs(stack - before).max()
        rounding = np.finfo(before.dtype).eps * (largest + np.abs(before).max()) * (name != "still")
        assert np.abs(mean[name] - np.average(stack, 0, scans)).max() <= sites * largest / 2**31 + rounding


@pytest.fixture
def three(tmp_path):
    rng, model = np.random.default_rng(0), Tensors.pack({"x": np.zeros(250_000, "f4"), "y": np.zeros(3, "f4")})
    return Sum(tmp_path, model, [moved(rng, model, 1), model, moved(rng, model, 1)], [10, 20, 30])


def test_one_upload_or_the_sum_of_two_looks_uniform_and_says_nothing_of_the_update(three):
    first, unchanged, _ = (upload.payload.view(np.int32) for upload in three.uploads())
    for words in (first, unchanged, first + unchanged):
        assert stats.chisquare(np.bincount(words.view(np.uint8))).pvalue > 1e-7
        assert stats.kstest(words / 2**32 + 0.5, "uniform").pvalue > 1e-7
    assert abs(stats.spearmanr(first[:250_000], three.answers[0]._pairs[0][1]).statistic) < 0.012
    assert min(abs(number) for number in fixed_point.from_bytes(three.figures[1].masked)) > 2**200


def test_a_site_that_spoils_its_masks_is_noticed(three):
    uploads = three.uploads()
    uploads[1].payload[:] = 0
    with pytest.raises(neurofed.NeuroFedError, match="did not cancel"):
        three.mean(uploads)


def test_other_peaks_get_other_masks_and_another_answer_gets_another_key(three):
    upload = three.uploads()[1].payload
    wider = Masking(keys=three.keys, peaks=[2 * peak for peak in three.peaks])
    assert np.mean(three.answers[1].tensors(wider, three.credentials[1], None).payload == upload) < 0.01
    with pytest.raises(SiteError, match="below the site's own"):
        three.answers[0].tensors(Masking(keys=three.keys, peaks=[1e-6, 1e-6]), three.credentials[0], None)

    again = three.answer(three.sites[1], three.model, 21)
    with pytest.raises(SiteError, match="is lost"):
        again.figures(Masking(keys=three.keys), three.credentials[1], None)
    assert again.offer(three.credentials[1]).key.key != three.keys[1].key


def test_a_key_is_bound_to_its_step_and_pins_stop_a_coordinator_that_certifies_itself(three):
    answer, own, other = three.answers[0], three.credentials[0], three.sites[1]
    pins = {site: fingerprint(held.parsed) for site, held in zip(three.sites, three.credentials, strict=True)}

    def with_key(key):
        return Masking(keys=[three.keys[0], key, three.keys[2]])

    stale = three.answer("stale", three.model, 20, step="another").offer(three.credentials[1]).key
    with pytest.raises(SiteError, match="did not sign its key for this step"):
        answer.figures(with_key(stale), own, None)
    forged = three.answer("forged", three.model, 20).offer(three.certify(other)).key
    assert answer.figures(with_key(forged), own, None).masked, "without pins, the CA is trusted"
    assert answer.figures(with_key(three.keys[1]), own, pins).masked
    with pytest.raises(SiteError, match="not the one in the policy's `peers`"):
        answer.figures(with_key(forged), own, pins)


def test_summed_scores_are_the_pooled_ones():
    recipe = parse_plan(plan(label=["age", "group"], classes={"group": ["x", "y"]}))
    scales, task, released = [LabelScale(mean=50, sd=9), LabelScale(class_shares=[0.5, 0.5])], Task(test={}), []
    for size in (40, 3, 25):
        rng = np.random.default_rng(size)
        ages, groups = rng.normal(size + 20, 9, size), np.arange(size) % 2
        examples = [Example(person=str(i), part="test", labels=[ages[i], groups[i]]) for i in range(size)]
        chances = 1 / (1 + np.exp(rng.normal(-groups, 1)))
        predicted = [ages + rng.normal(0, 4, size), np.log(np.stack([1 - chances, chances], 1))]
        released.append(Result(scores=release.scores(examples, predicted, scales, 5, final=True)))

    summed = sums.summed(recipe, task, iter(np.sum([sums.addends(recipe, task, one) for one in released], 0).tolist()))

    (age, group), sites = summed.scores.labels, [released[0].scores, released[2].scores]
    for field, value in scores.pooled(site.labels[0] for site in sites).ListFields():
        assert getattr(age, field.name) == (value if field.name == "count" else pytest.approx(value, rel=1e-9))
    within = np.average([site.labels[1].classes[1].auc for site in sites], weights=[20 * 20, 12 * 13])
    assert scores.pooled([group]).classes[1].auc == pytest.approx(within)


def test_a_masked_run_gives_the_plain_runs_model_and_no_sites_own_figures(scripted, tmp_path):
    plain, masked = scripted.train(tmp_path / "plain"), scripted.train(tmp_path / "masked", **MASKED)

    expected, model = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "masked"))
    np.testing.assert_allclose(model["wide"], expected["wide"], rtol=3e-7)
    assert (model["batches"], model["constant"].tolist()) == (expected["batches"], [HUGE_COUNTER])
    assert masked.test == plain.test
    assert [site.test for site in masked.sites.values()] == [None] * 3
    assert "Hidden by secure aggregation" in (tmp_path / "masked" / "report.html").read_text()
    for entry in neurofed.audit(state=scripted.folder / "b" / "state", run=masked.run):
        assert entry["said"].keys() <= {"seconds", "cohort", "key", "masked"}
        assert "mean" not in json.dumps(entry["said"].get("cohort"))
        assert entry.get("tensors", {"masked": True})["masked"]


@pytest.mark.parametrize(("fault", "message"), [("nan", "non-finite"), ("absurd", "sum of the sites' updates was")])
def test_a_bad_update_under_masks_never_touches_the_model(scripted, tmp_path, fault, message):
    with pytest.raises(neurofed.NeuroFedError, match=message):
        scripted.train(tmp_path, name=fault, **MASKED)
    assert load_file(tmp_path / "model.safetensors")["weight"][0, 0] == pytest.approx(4.6)


def test_a_step_starts_again_if_a_site_loses_its_key(scripted, tmp_path):
    run = neurofed.submit(plan(name="stall", **MASKED), state=scripted.state)
    wait_for(lambda: any(e.get("round") == 2 for e in neurofed.audit(state=scripted.folder / "a" / "state", run=run)))
    for key in scripted.folder.glob("a/state/runs/*/steps/*.key"):
        key.write_bytes(b"")
    (scripted.folder / "c" / "go").touch()

    neurofed.watch(run, out=tmp_path, state=scripted.state, progress=False)
    assert load_file(tmp_path / "model.safetensors")["weight"][0, 0] == pytest.approx(9.2)
    assert "lost its key" in scripted.log("coordinator")


@pytest.mark.parametrize("keys", [{"sites": ["a", "b"]}, {"min_sites": 3}, {"compare": "single"}, {"test_sites": "c"}])
def test_what_masks_cannot_hide_is_refused(scripted, keys):
    with pytest.raises(neurofed.NeuroFedError, match="Secure aggregation"):
        neurofed.submit(plan(**MASKED, **keys), state=scripted.state)

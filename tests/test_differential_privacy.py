"""Clipping by person, the noise, and the accounting."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import neurofed
from neurofed_common.errors import SiteError
from neurofed_common.plan import parse_plan
from neurofed_node.outputs import Targets
from neurofed_node.stewardship.budget import Budget, Spending, epsilon_of, least_noise
from neurofed_node.stewardship.policy import Policy
from neurofed_node.training import private
from neurofed_node.training.private import PrivateTrainer
from support.datasets import plan

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")
EDGES = 45
MLP = {"input": {"modality": "connectome", "atlas": "x"}, "model": "mlp", "privacy": {"epsilon": 4, "clip": 0.5}}


def by_integration(noise, rate, steps, delta):
    """Rényi divergences from their definition, and ε from them by Balle et al. 2020, theorem 21."""

    def divergence(order):
        def density(x):
            ratio = np.logaddexp(np.log1p(-rate), np.log(rate) + (2 * x - 1) / (2 * noise**2))
            return np.exp(stats.norm.logpdf(x, 0, noise) + order * ratio)

        return np.log(integrate.quad(density, -12 * noise, order + 12 * noise, points=[0, order])[0]) / (order - 1)

    return min(
        steps * divergence(a) + np.log1p(-1 / a) - np.log(delta * a) / (a - 1) for a in np.geomspace(1.5, 25, 25)
    )


@pytest.mark.parametrize(("noise", "rate", "steps"), [(1.1, 0.01, 6000), (4, 0.3, 500), (9, 0.1, 400)])
def test_epsilon_agrees_with_an_accountant_that_shares_no_code(noise, rate, steps):
    spent = epsilon_of([Spending(noise=noise, rate=rate, steps=steps)], 1e-5)
    assert spent == pytest.approx(by_integration(noise, rate, steps, 1e-5), rel=0.01)
    assert least_noise(spent, 1e-5, rate, steps) == pytest.approx(noise, rel=0.004)


def test_the_budget_adds_up_over_runs_and_restarts_and_refuses_a_run_before_its_first_step(tmp_path):
    policy, planned = Policy(epsilon=3), Spending(noise=least_noise(2, 1e-5, 0.2, 100), rate=0.2, steps=100)
    for run in ("first", "second"):
        for _ in range(4):
            spent = Budget(tmp_path).charge(run, planned, 25, policy)
        assert epsilon_of([spent], 1e-5) == pytest.approx(2, abs=0.01)

    with pytest.raises(SiteError, match=r"would bring ε to 3\.\d+ here"):
        Budget(tmp_path).charge("third", planned, 1, policy)
    assert len(Budget(tmp_path).runs()) == 2
    (tmp_path / "budget.json").write_text("{")
    with pytest.raises(SiteError, match="damaged"):
        Budget(tmp_path).charge("third", planned, 1, policy)


def trainer_for(folder, scans_of_each, **keys):
    people = {}
    for person, count in enumerate(scans_of_each):
        for scan in range(count):
            people[path := folder / f"{person}-{scan}.npy"] = str(person)
            np.save(path, np.random.default_rng([person, scan]).normal(size=EDGES).astype(np.float16))
    trainer = PrivateTrainer(
        parse_plan(plan(**MLP | keys)),
        EDGES,
        people,
        lambda planned, steps: Budget(folder).charge("run", planned, steps, Policy()),
    )
    targets = Targets(np.ones((len(people), 1)), np.ones((len(people), 1)))
    return trainer, lambda number=1: trainer.train(list(people), targets, number, 1e-3, lambda _: None)


def test_each_gradient_is_clipped_as_if_it_were_taken_alone(tmp_path):
    trainer, _ = trainer_for(tmp_path, [1])
    for layer in trainer.trained.modules():
        layer.train(not isinstance(layer, torch.nn.BatchNorm1d | torch.nn.Dropout))
    generator = torch.Generator().manual_seed(0)
    scans = torch.randn(6, EDGES, generator=generator) * torch.tensor([0.1, 1, 1, 10, 100, 1])[:, None]
    targets = torch.tensor([[[3.0, weight]] for weight in (0.1, 1, 0, 1, 1, 1)])
    weights = [weight for weight in trainer.trained.parameters() if weight.requires_grad]

    found = torch.cat([part.flatten() for part in trainer.clipped_sum(scans, targets)])

    trainer._clipper.disable_hooks()
    losses = [
        (trainer.trained(scan[None]) - 3).abs().sum() * wanted[0, 1]
        for scan, wanted in zip(scans, targets, strict=True)
    ]
    alone = torch.stack([torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)]) for loss in losses])
    norms = alone.norm(dim=1, keepdim=True)
    assert norms[0] < 0.5 < norms[4]
    torch.testing.assert_close(found, (alone * (0.5 / norms).clamp(max=1)).sum(0), atol=1e-5, rtol=1e-4)


def test_a_person_with_many_scans_counts_once_and_everyone_is_drawn_at_the_charged_rate(tmp_path, monkeypatch):
    trainer, train = trainer_for(tmp_path, [30] + [1] * 19, training={"batch_size": 5, "steps": 400})
    drawn, steps, inputs = [], [], trainer.inputs
    monkeypatch.setattr(trainer, "inputs", lambda groups: (drawn.extend(groups[0]), inputs(groups))[1])
    monkeypatch.setattr(trainer, "clipped_sum", lambda *_: [0] * 6)
    monkeypatch.setattr(
        trainer._optimiser, "step", lambda: (steps.append([p.name.split("-")[0] for p in drawn]), drawn.clear())
    )

    train()

    (spent,) = Budget(tmp_path).runs().values()
    assert (spent.rate, spent.steps) == (0.25, 400)
    assert all(len(set(step)) == len(step) for step in steps)
    assert 50 < sum("0" in step for step in steps) < 150
    assert len({len(step) for step in steps}) > 5, "Poisson sampling has no fixed size"


def test_the_noise_has_the_charged_size_and_owes_nothing_to_the_seed(tmp_path):
    gradients = []
    for name in "ab":
        (tmp_path / name).mkdir()
        trainer, train = trainer_for(tmp_path / name, [1] * 40, rounds=500, training={"batch_size": 10, "steps": 1})
        before = trainer.weights().arrays()
        assert not len(train())
        gradients.append(trainer.trained[0].weight.grad.flatten().numpy() * 10)

    (spent,) = Budget(tmp_path / "a").runs().values()
    assert gradients[0].std() == pytest.approx(0.5 * spent.noise, rel=0.08)
    assert abs(np.corrcoef(gradients)[0, 1]) < 0.11
    assert stats.kstest(private.secret_noise(torch.empty(100_000)).numpy(), "norm").pvalue > 1e-7
    after = trainer.weights().arrays()
    assert all((after[name] == before[name]).all() for name in before if name.startswith(("1.", "5."))), "BatchNorm"


@pytest.mark.parametrize(
    "keys", [{"model": "ridge"}, {"model": "sfcn", "input": plan()["input"]}, {"compare": "single"}]
)
def test_a_plan_that_cannot_be_protected_is_refused(keys):
    with pytest.raises(neurofed.NeuroFedError, match=r"`privacy\.epsilon`"):
        parse_plan(plan(**MLP | keys))

"""The networks, and the fast paths against plain float32. With a GPU, the CUDA path is tested too."""

import numpy as np
import pytest
import torch
from monai.networks.nets import DenseNet121
from sklearn.linear_model import RidgeCV
from torch import nn

from neurofed_common.networks import MONAI
from neurofed_common.plan import parse_plan
from neurofed_common.plan_parts import Label
from neurofed_common.tensors import TensorError
from neurofed_node.outputs import Targets
from neurofed_node.training import batches
from neurofed_node.training.precision import Compute, folded_stem
from neurofed_node.training.ridge import Ridge
from neurofed_node.training.trainer import Trainer
from support.datasets import head, plan

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MIXED = [
    pytest.param(Compute(CPU, torch.bfloat16), id="cpu-bfloat16"),
    pytest.param(Compute(CUDA, torch.float16), id="cuda-float16", marks=needs_gpu),
]
PLAIN = [pytest.param(Compute(CPU, None), id="cpu"), pytest.param(Compute(CUDA, None), id="cuda", marks=needs_gpu)]
DENSENET = parse_plan(plan(model="densenet121", input={"modality": "T1w", "shape": [32, 32, 32]}))


def quiet(_):
    pass


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """Volumes, and the standardised ages that they show."""
    folder, ages = tmp_path_factory.mktemp("volumes"), np.linspace(20, 80, 20)
    for index, age in enumerate(ages):
        np.save(folder / f"{index:02}.npy", (head(age, index)[None] / 40 - 0.5).astype(np.float16))
    return sorted(folder.iterdir()), Targets((ages[:, None] - 50) / 18, np.ones((20, 1)))


@pytest.mark.parametrize("compute", PLAIN)
def test_densenet121_is_monais_and_its_weights_give_the_same_output_there(compute, tmp_path):
    trainer, plain = Trainer(DENSENET, compute), DenseNet121(spatial_dims=3, in_channels=1, out_channels=1).eval()
    weights = trainer.weights().arrays()
    plain.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    scan = np.random.default_rng(0).normal(size=(1, 33, 34, 32)).astype(np.float16)
    np.save(tmp_path / "scan.npy", scan)

    assert sum(parameter.numel() for parameter in plain.parameters()) == 11_243_649
    assert (len(weights), sum(array.dtype == np.int64 for array in weights.values())) == (727, 121)
    expected = plain(torch.from_numpy(scan).float()[None]).item()
    assert trainer.predict([tmp_path / "scan.npy"], quiet)[0] == pytest.approx(
        [expected], rel=1e-2 if compute.on_gpu else 1e-4
    )
    with pytest.raises(TensorError):
        trainer.load(Trainer(parse_plan(plan())).weights())


@pytest.mark.parametrize("compute", MIXED)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 2, 2), (2, 5, 4), (4, 2, 5), (5, 4, 2), (3, 3, 3), (4, 4, 4), (8, 9, 8)], ids=str
)
def test_mixed_precision_gradients_match_float32_on_feature_maps_of_every_depth(compute, shape):
    def gradients(compute):
        torch.manual_seed(0)
        layers = nn.Conv3d(1, 128, 1), nn.Conv3d(128, 32, 3, padding=1), nn.AdaptiveAvgPool3d(1), nn.Flatten()
        network = compute.adapt(nn.Sequential(*layers, nn.Linear(32, 1)))
        with compute.autocast():
            output = network(torch.randn(4, 1, *shape).to(compute.device))
        assert output.dtype == torch.float32
        output.sum().backward()
        return [parameter.grad.cpu() for parameter in network.parameters()]

    for mixed, plain in zip(gradients(compute), gradients(Compute(CPU, None)), strict=True):
        assert (mixed - plain).norm() < 0.03 * plain.norm()


@pytest.mark.parametrize("compute", PLAIN + MIXED)
def test_every_path_learns_and_follows_float32(compute, cached):
    recipe = parse_plan(plan(training={"epochs": 4}))
    trainer, reference = Trainer(recipe, compute), Trainer(recipe, Compute(CPU, None))
    losses = [trainer.train(*cached, number, 1e-3, quiet).mean() for number in (1, 2, 3)]

    assert losses[0] == pytest.approx(reference.train(*cached, 1, 1e-3, quiet).mean(), rel=0.2)
    assert losses[-1] < 0.6 * losses[0]
    reference.load(trainer.weights())
    np.testing.assert_allclose(
        trainer.predict(cached[0], quiet), reference.predict(cached[0], quiet), atol=0.02 if compute.on_gpu else 1e-5
    )


def test_the_statistics_sent_are_those_of_the_weights_sent(cached):
    trainer = Trainer(parse_plan(plan()), Compute(CPU, None))
    trainer.train(*cached, 1, 1e-2, quiet)

    (scans,) = batches.load([cached[0]], CPU)
    expected = trainer.network[0](scans).mean((0, 2, 3, 4)).detach()
    np.testing.assert_allclose(trainer.weights().arrays()["1.running_mean"], expected, atol=1e-4)


def test_a_batch_taken_in_pieces_gives_the_gradient_of_the_whole(cached, monkeypatch):
    trainer, (scans,) = Trainer(parse_plan(plan()), Compute(CPU, None)), batches.load([cached[0][:7]], CPU)
    trainer.network.eval()  # so that BatchNorm does not depend on the piece
    sizes = []
    trainer.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))

    def outcome():
        return trainer.gradients(scans, torch.linspace(-1, 1, 14).view(7, 1, 2)), [
            p.grad for p in trainer.network.parameters()
        ]

    whole = outcome()
    monkeypatch.setattr("neurofed_node.training.trainer._CPU_VOXELS", 1)
    torch.testing.assert_close(outcome(), whole)
    assert sizes == [7, 3, 2, 2]


@pytest.mark.parametrize("shape", [(8, 8, 8), (9, 12, 7)])
def test_the_gpus_folded_stem_is_the_same_convolution(shape):
    stem, scans = nn.Conv3d(1, 4, 7, stride=2, padding=3).double(), torch.randn(2, 1, *shape).double()
    outputs = folded_stem(stem, scans), stem(scans)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), stem.weight) for out in outputs))


def test_feature_maps_are_channels_last_after_the_one_channel_stem():
    trainer = Trainer(parse_plan(plan()), Compute(CPU, None))
    features = trainer.network[:2](torch.randn(2, 1, 16, 16, 16))
    assert features.is_contiguous(memory_format=torch.channels_last_3d)


def test_a_new_trainer_with_saved_moments_repeats_a_round_bit_for_bit(cached):
    first, resumed, afresh = (Trainer(parse_plan(plan()), Compute(CPU, None)) for _ in range(3))
    first.train(*cached, 1, 1e-3, quiet)
    resumed.load_moments(first.moments())
    weights = first.weights()
    for trainer in (first, resumed, afresh):
        trainer.load(weights)
        trainer.train(*cached, 2, 1e-3, quiet)

    assert first.weights().digest == resumed.weights().digest != afresh.weights().digest


@pytest.mark.parametrize(("count", "size"), [(5, 10), (10, 10), (11, 10), (31, 10), (3, 2), (997, 64)])
def test_an_epoch_has_every_scan_and_no_small_batch(count, size):
    order = batches.epoch(count, size, np.random.default_rng(0))
    assert set(order.ravel()) == set(range(count))
    assert 2 <= order.shape[1] <= size
    assert order.size - count < len(order)


@pytest.mark.parametrize("model", ["resnet10", "seresnet50", "efficientnet-b0"])
def test_monais_networks_train_by_name_on_several_contrasts_and_labels(model, tmp_path):
    side = MONAI[model]
    keys = {"label": ["age", "group"], "classes": {"group": ["a", "b", "c"]}, "model": model}
    trainer = Trainer(parse_plan(plan(input={"modality": ["T1w", "FLAIR"], "shape": [side] * 3}, **keys)))
    paths = [tmp_path / f"{index}.npy" for index in range(2)]
    for index, path in enumerate(paths):
        np.save(path, np.random.default_rng(index).normal(size=(2, side, side, side)).astype(np.float16))
    before = trainer.weights().digest

    assert np.isfinite(trainer.train(paths, Targets(np.array([[1.0, 2], [-1, 0]]), np.ones((2, 2))), 1, 1e-3, quiet))
    assert trainer.weights().digest != before
    assert trainer.predict(paths, quiet).shape == (2, 4)


def test_a_gap_in_a_label_gives_no_gradient(cached):
    def trained(value_in_the_gap):
        values = np.c_[cached[1].values, np.r_[np.ones(10), np.full(10, value_in_the_gap)]]
        trainer = Trainer(parse_plan(plan(label=["age", "score"])), Compute(CPU, None))
        trainer.train(cached[0], Targets(values, np.c_[np.ones(20), np.arange(20) < 10]), 1, 1e-3, quiet)
        return trainer.weights().digest

    assert trained(-50) == trained(50)


def test_shallow_training_computes_features_once_and_changes_only_the_head(cached):
    earlier = Trainer(parse_plan(plan()), Compute(CPU, None))
    earlier.train(*cached, 1, 1e-3, quiet)
    trainer, seen = Trainer(parse_plan(plan(init="x", transfer="shallow")), Compute(CPU, None)), []
    trainer.start_from(earlier.weights(), keep_head=False)
    trainer.network[0].register_forward_hook(lambda *_: seen.append(1))
    for number in (1, 2):
        trainer.train(*cached, number, 1e-2, quiet)

    after, before = trainer.network.state_dict(), earlier.weights().arrays()
    assert [name for name in after if not np.array_equal(after[name], before[name])] == ["21.weight", "21.bias"]
    assert (set(trainer.weights().arrays()), len(seen)) == ({"21.weight", "21.bias"}, 20)


def test_ridge_at_one_site_is_scikit_learns_with_its_best_leave_one_out_penalty():
    rng = np.random.default_rng(0)
    for people, width in ((30, 80), (80, 12)):
        x = rng.normal(3, 1, (people, width))
        y = x @ rng.normal(size=width) + rng.normal(0, 3, people)
        ridge = Ridge([Label("age")], width, x.__getitem__)
        ridge.train(range(people), Targets(y[:, None], np.ones((people, 1))), 1, 0, quiet)
        expected = RidgeCV(np.logspace(-3, 3, 25) * x.var(0).sum()).fit(x, y)
        np.testing.assert_allclose(ridge.predict(range(people), quiet)[:, 0], expected.predict(x), atol=2e-3)

"""Flower's strategies on the updates in a file. Runs in the peers' environment."""

import sys
from unittest.mock import Mock

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

given = np.load(sys.argv[1])
strategies = {
    "fedavg": flower.FedAvg(),
    "fedavgm": flower.FedAvgM(server_learning_rate=0.8, server_momentum=0.9),
    "fedadam": flower.FedAdam(beta_1=0.9, beta_2=0.99, tau=1e-9),
    "fedyogi": flower.FedYogi(eta=0.05, beta_1=0.9, beta_2=0.99, tau=1e-9),
    "qfedavg": flower.QFedAvg(client_learning_rate=1 / 0.01, q=2),
    "median": flower.FedMedian(),
    "trimmed-mean": flower.FedTrimmedAvg(beta=0.2),
}
ends = {}
for name, strategy in strategies.items():
    weights = given["first"]
    for number, (updates, losses) in enumerate(zip(given["updates"], given["losses"], strict=True), start=1):
        # As `configure_train` would leave it.
        sent = ArrayRecord({"w": Array(weights)})
        strategy.current_arrays = {"w": weights} if name in ("fedadam", "fedyogi") else sent
        if name == "fedadam":  # this undoes Flower's bias correction, which the paper does not have
            strategy.eta = 0.05 * (1 - 0.9 ** (number + 1)) / np.sqrt(1 - 0.99 ** (number + 1))
        replies = [
            Mock(
                has_error=lambda: False,
                content=RecordDict(
                    {
                        "arrays": ArrayRecord({"w": Array(weights + update)}),
                        "metrics": MetricRecord({"num-examples": int(size), "train_loss": float(loss)}),
                    }
                ),
            )
            for update, loss, size in zip(updates, losses, given["sizes"], strict=True)
        ]
        weights = strategy.aggregate_train(number, replies)[0]["w"].numpy().astype(np.float32)
    ends[name] = weights
np.savez(sys.argv[2], **ends)

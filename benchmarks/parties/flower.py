"""Flower's server, given weights, a number of sites and of rounds; or else a client that changes one number."""

import json
import sys
import time
from pathlib import Path

import flwr
import numpy as np

address, folder, *serving = sys.argv[1:]
certificate, key = (Path(folder, name).read_bytes() for name in ("certificate.pem", "key.pem"))


class IdleClient(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        parameters[-1][...] += 1
        return parameters, 100, {}


def serve(weights, sites, rounds):
    stamps = []

    def stamp(number, *_):
        """Flower calls this before the first round, and after each."""
        stamps.append(time.monotonic())
        if number == 0:
            print("listening", flush=True)

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=sites,
        min_available_clients=sites,
        evaluate_fn=stamp,
        initial_parameters=flwr.common.ndarrays_to_parameters(list(np.load(weights).values())),
        accept_failures=False,
    )
    config = flwr.server.ServerConfig(num_rounds=rounds)
    flwr.server.start_server(
        server_address=address, config=config, strategy=strategy, certificates=(certificate, certificate, key)
    )
    print(json.dumps(stamps), flush=True)
    sys.stdin.read()  # stay, so that the peak memory can be read


if serving:
    serve(serving[0], int(serving[1]), int(serving[2]))
else:
    flwr.client.start_client(server_address=address, client=IdleClient().to_client(), root_certificates=certificate)

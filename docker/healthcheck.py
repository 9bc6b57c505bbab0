"""Exits with 0 if the coordinator or node in this container is alive."""

import os
from http.client import HTTPConnection

address = os.environ["NEUROFED_METRICS"]
if address != "off":
    connection = HTTPConnection(address.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]"), timeout=5)
    connection.request("GET", "/healthz")
    raise SystemExit(connection.getresponse().status != 200)

"""Pooled neuroCombat on the table in a file. Runs in the peers' environment."""

import sys

import numpy as np
import pandas as pd
from neuroCombat import neuroCombat

given = np.load(sys.argv[1])
numbers, classes = given["numbers"].tolist(), given["classes"].tolist()
covariates = pd.DataFrame({name: given[name] for name in ("site", *numbers, *classes)})
np.save(sys.argv[2], neuroCombat(given["features"].T, covariates, "site", classes, numbers)["data"].T)

"""Meta-matching on this machine: `match`, its experiment, and the models that it writes."""

"""Stubs generated from protos/neurofed/v1 by `make generate`."""

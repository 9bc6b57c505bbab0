"""Defaults that the command line and the Python API share. Importing this loads nothing heavy."""

from os import PathLike

StrPath = str | PathLike[str]

LISTEN = "0.0.0.0:7443"
METRICS = "127.0.0.1:9464"
CERTIFICATE_LIFETIME = "365 d"
MIN_SUBJECTS = 5
DEMO_OUT = "neurofed-demo"

"""`python -m neurofed`."""

from neurofed.cli import main

main()

"""Runs the command line as `python -m recurro`."""

from recurro.cli import main

main()

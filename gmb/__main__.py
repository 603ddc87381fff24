"""Entry point of `python -m gmb`."""

from gmb.cli.main import run_program

run_program()

"""`python -m cellgen`."""

from .cli import main

main()

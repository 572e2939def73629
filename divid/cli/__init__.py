"""The `divid` command. Commands hold no logic, and import what they need only when they run."""

from divid.cli.app import main

__all__ = ["main"]

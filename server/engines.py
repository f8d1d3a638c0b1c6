"""The served model's engine and those of whole-model skeptics, which are watched as one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steering.engine.engine import Engine, Load
    from steering.job import Served


def engines(served: "Served") -> set["Engine"]:
    readers = (bundle.reader for bundle in served.bundles.values())
    return {served.engine} | {reader.engine for reader in readers if reader}


def load(served: "Served") -> "Load":
    """All the running and waiting requests, and the fullest cache."""
    from steering.engine.engine import Load

    running, waiting, usage = zip(*(each.load for each in engines(served)), strict=True)
    return Load(sum(running), sum(waiting), max(usage))

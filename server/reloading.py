"""Takes up the bundles' folders when they change."""

import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from server.allocator import settle
from server.banner import raw_warning
from server.metrics import Metrics
from server.needs import lacking_part
from steering.errors import LoadError
from steering.request import Defaults

if TYPE_CHECKING:
    from steering.bundle import Bundle
    from steering.engine.engine import Engine
    from steering.model import Model

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class Reloader:
    """It polls, since file events miss network volumes and a symlink that is swapped above."""

    def __init__(
        self,
        model: "Model",
        defaults: Defaults,
        metrics: Metrics,
        adopt: Callable[["Engine"], None],
    ) -> None:
        """`adopt` gets a new skeptic's engine before any request does."""
        self._model, self._defaults, self._metrics, self._adopt = model, defaults, metrics, adopt
        self._unsettled = threading.Event()  # a whole-model skeptic has come or gone
        bundles = model.served.bundles.items()
        self._folders = {name: bundle.folder for name, bundle in bundles if bundle.folder}
        self._seen: dict[str, object] = {}
        self._tried: dict[str, object] = {}

    def run(self, stopped: threading.Event) -> None:
        while not stopped.wait(_POLL_SECONDS):
            for name, folder in self._folders.items():
                stamp = _stamp(folder)
                # The same twice, so that a copy in progress is not taken for damage.
                if stamp == self._seen.get(name) and stamp != self._tried.get(name):
                    self._tried[name] = stamp
                    self._reload(name, folder)
                self._seen[name] = stamp
            if self._unsettled.is_set():
                self._unsettled.clear()
                stopped.wait(_POLL_SECONDS)  # for a retired engine's thread to end
                settle()

    def _reload(self, name: str, folder: Path) -> None:
        served, fields = self._model.served, {"fields": {"bundle": name}}
        try:
            # On a thread that then ends, or its OpenMP team would slow every step.
            with ThreadPoolExecutor(1) as loader:
                bundle = loader.submit(self._changed, name, folder).result()
        except Exception as error:
            logger.error("The loaded bundle stays in use. %s", error, extra=fields)
            self._metrics.damaged.labels(name).set(1)
            self._metrics.reloads.labels(name, "failed").inc()
            return
        if bundle:
            if bundle.reader and bundle.reader.skeptic.folder:
                self._adopt(bundle.reader.engine)
                self._unsettled.set()
            if (old := served.bundles[name].reader) and old.skeptic.folder:
                weakref.finalize(old, self._unsettled.set)  # after its last request
            served.bundles = served.bundles | {name: bundle}
            logger.info("A changed bundle is in use", extra=fields)
            if warning := raw_warning(served, bundle):
                logger.warning(warning, extra=fields)
            self._metrics.reloads.labels(name, "loaded").inc()
        self._metrics.damaged.labels(name).set(0)

    def _changed(self, name: str, folder: Path) -> "Bundle | None":
        """It is placed last, since a whole-model skeptic then takes its memory."""
        from steering.bundle import load_bundle

        served = self._model.served
        bundle = load_bundle(folder, served.identity)
        if bundle.digest == served.bundles[name].digest:
            return None
        bundle.name = name  # a symlink may now lead to a folder of another name
        defaults = self._defaults if name == next(iter(served.bundles)) else Defaults()
        if part := lacking_part(served, bundle, defaults):
            raise LoadError(f"{folder} has no {part}, which the server's flags need.")
        return self._model.place(bundle)


def _stamp(folder: Path) -> object:
    try:
        paths = [*folder.iterdir(), *folder.glob("skeptic/**/*")]
        files = {path: path.stat() for path in paths if path.is_file()}
    except OSError:
        return {}
    return {path: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files.items()}

"""A real `sextus serve` process."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

SEXTUS = (sys.executable, "-m", "server")


class Server(NamedTuple):
    http: httpx.Client
    process: subprocess.Popen
    banner: str
    log: Path

    def logged(self, **fields):
        """The first line of the log with these fields, once it has been written."""

        def find():
            lines = map(json.loads, self.log.read_text().split("\n")[:-1])
            return next((line for line in lines if fields.items() <= line.items()), None)

        return eventually(find)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == f"sextus_{name}"]
        assert samples, name
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def wait_for(self, name, value, **labels):
        eventually(lambda: self.metric(name, **labels) == value)


def eventually(check, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def serving(*arguments, command=SEXTUS, **options):
    line = [*command, "serve", *map(str, arguments), "--port", "0"]
    options |= {"stdout": subprocess.PIPE, "text": True}
    with (
        NamedTemporaryFile() as log,
        subprocess.Popen(line, **{"stderr": log} | options) as process,
    ):
        try:
            banner = ""
            while "curl" not in banner and (text := process.stdout.readline()):
                banner += text
            address = re.search(r"serving at (\S+)", banner)
            assert address, banner + Path(log.name).read_text()
            with httpx.Client(base_url=address[1], timeout=120, trust_env=False) as http:
                yield Server(http, process, banner, Path(log.name))
        finally:
            process.kill()

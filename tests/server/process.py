"""A real `sextus serve` process."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

SEXTUS = (sys.executable, "-m", "server")


class Server(NamedTuple):
    http: httpx.Client
    process: subprocess.Popen
    banner: str

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == f"sextus_{name}"]
        assert samples, name
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def wait_for(self, name, value):
        deadline = time.monotonic() + 30
        while self.metric(name) != value:
            assert time.monotonic() < deadline, name
            time.sleep(0.02)


@contextmanager
def serving(*arguments, command=SEXTUS, **options):
    line = [*command, "serve", *map(str, arguments), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(line, **pipes, **options) as process:
        try:
            banner = ""
            while "curl" not in banner and (text := process.stdout.readline()):
                banner += text
            address = re.search(r"serving at (\S+)", banner)
            assert address, banner
            with httpx.Client(base_url=address[1], timeout=120, trust_env=False) as http:
                yield Server(http, process, banner)
        finally:
            process.kill()

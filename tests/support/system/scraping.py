"""Prometheus and promtool, with the configuration that ccld ships."""

import shutil
import subprocess

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.lab import TIMEOUT_S, free_port
from support.paths import ROOT
from support.programs import needs

SHIPPED = ROOT / "deploy/prometheus"


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(found, name, **labels):
    return sum(one.value for one in found if one.name == name and labels.items() <= one.labels.items())


def promtool(*arguments, text=""):
    done = subprocess.run([needs("promtool"), *arguments], input=text, capture_output=True, text=True, cwd=SHIPPED)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


class Prometheus:
    """Only its targets and its intervals differ from the shipped ones."""

    def __init__(self, lab, analyzer, agents):
        folder, address = shutil.copytree(SHIPPED, lab.folder / "prometheus"), f"127.0.0.1:{free_port()}"
        config = yaml.safe_load((folder / "prometheus.yml").read_text())
        config["global"]["evaluation_interval"] = "1s"
        for job in config["scrape_configs"]:
            job["scrape_interval"] = "1s"
        config["scrape_configs"][0]["static_configs"] = [{"targets": [analyzer]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (folder / "ccld-agents.yml").write_text(yaml.safe_dump([{"targets": agents}]))
        places = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"
        self.process = lab.start([needs("prometheus"), *places, f"--web.listen-address={address}"])
        self._client = lab.closing(
            httpx.Client(base_url=f"http://{address}/api/v1/", trust_env=False, verify=False, timeout=TIMEOUT_S)
        )
        self.process.until("Server is ready")

    def get(self, path, **parameters):
        answer = self._client.get(path, params=parameters).json()
        assert answer["status"] == "success", (answer, parameters)
        return answer["data"]

    def firing(self):
        return [alert for alert in self.get("alerts")["alerts"] if alert["state"] == "firing"]

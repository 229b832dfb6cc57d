"""The script behind `make dashboards`, which writes Grafana's dashboards into a folder as JSON."""

import sys
from pathlib import Path

from _fleet import fleet
from _health import health
from _job import job
from grafana_foundation_sdk.cog.encoder import JSONEncoder

if len(sys.argv) != 2:
    sys.exit("usage: python tools/dashboards FOLDER")
for builder in (fleet(), job(), health()):
    dashboard = builder.build()
    for number, panel in enumerate(dashboard.panels or (), 1):
        panel.id_val = number
    Path(sys.argv[1], f"{dashboard.uid}.json").write_text(
        JSONEncoder(sort_keys=True, indent=1).encode(dashboard) + "\n"
    )

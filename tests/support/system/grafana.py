"""Asks a real Prometheus what Grafana would ask it for a dashboard. Nothing is drawn."""

import json
import re
import time
from urllib.parse import quote

from support.paths import ROOT

FOLDER = ROOT / "deploy/grafana/dashboards"
_REFERENCE = re.compile(r"\$(\w+)|\$\{([\w.]+)(?::(\w+))?\}")
_RANGE_S = 120
_BUILT_IN = {"__range": f"{_RANGE_S}s", "__rate_interval": "60s", "__url_time_range": "from=now-3h&to=now"}


def escaped(value):
    """As Grafana's Prometheus data source puts one value in a query. It leaves a double quote as it is."""
    return value.replace("\\", "\\\\").replace("'", "\\\\'")


class Dashboard:
    def __init__(self, uid, prometheus, choose=min):
        """`choose` picks the job, given the list's texts."""
        self.model, self._prometheus = json.loads((FOLDER / f"{uid}.json").read_text()), prometheus
        panels = [panel for panel in self.model["panels"] if panel["type"] != "row"]
        self.panels = {panel["title"]: panel for panel in panels}
        assert len(self.panels) == len(panels), "two panels share a title"
        self.values = dict(_BUILT_IN)
        for variable in self.model["templating"]["list"]:
            options = {"ccld": "ccld-prometheus"} if variable["type"] == "datasource" else self._options(variable)
            assert options, f"no values for {variable['name']}"
            self.values[variable["name"]] = options[(choose if variable["name"] == "job" else min)(options)]

    def fill(self, text, more=(), default=escaped):
        values = self.values | dict(more)

        def replace(match):
            name = match[1] or match[2]
            encoded = quote(values[name], safe="")
            formats = {"raw": values[name], "percentencode": encoded, "queryparam": f"var-{name}={encoded}"}
            return formats[match[3]] if match[3] else default(values[name])

        return _REFERENCE.sub(replace, text)

    def link(self, title):
        return self.fill(next(link["url"] for link in self.model["links"] if link["title"] == title), default=str)

    def series(self, target):
        expression, now = self.fill(target["expr"]), time.time()
        if target["instant"]:
            return self._prometheus.get("query", query=expression)["result"]
        return self._prometheus.get("query_range", query=expression, start=now - _RANGE_S, end=now, step=1)["result"]

    def unanswered(self):
        """The queries that give no number."""
        return [
            (title, target["expr"])
            for title, panel in self.panels.items()
            for target in panel["targets"]
            if all(value == "NaN" for one in self.series(target) for _, value in one.get("values") or [one["value"]])
        ]

    def rows(self, title):
        """Of a table, after its transformations."""
        panel, rows = self.panels[title], []
        for target in panel["targets"]:
            column = f"Value #{target['refId']}" if len(panel["targets"]) > 1 else "Value"
            for one in self.series(target):
                new = one["metric"] | {column: float(one["value"][1])}
                agreeing = [row for row in rows if all(row.get(name, new[name]) == new[name] for name in new)]
                for row in agreeing:
                    row.update(new)
                rows += [] if agreeing else [new]
        return [{name: row[name] for name in self.columns(title) if name in row} for row in rows]

    def columns(self, title):
        steps = {step["id"]: step["options"] for step in self.panels[title]["transformations"]}
        return steps["filterFieldsByName"]["include"]["names"]

    def click(self, title, row, column):
        overrides = self.panels[title]["fieldConfig"]["overrides"]
        (settings,) = (override["properties"] for override in overrides if override["matcher"]["options"] == column)
        ((link,),) = (setting["value"] for setting in settings if setting["id"] == "links")
        return self.fill(link["url"], {f"__data.fields.{name}": str(value) for name, value in row.items()}, default=str)

    def _options(self, variable):
        """Each one's value, by its text."""
        query = self.fill(variable["query"])
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", query):
            return {one: one for one in self._prometheus.get(f"label/{match[2]}/values", **{"match[]": match[1]})}
        pattern, options = re.compile(variable["regex"].strip("/").replace("(?<", "(?P<")), {}
        for one in self._prometheus.get("query", query=re.fullmatch(r"query_result\((.+)\)", query)[1])["result"]:
            labels = ",".join(f'{name}="{value}"' for name, value in one["metric"].items())
            if match := pattern.search(f"{{{labels}}} {one['value'][1]} {one['value'][0] * 1000:.0f}"):
                options[match["text"]] = match["value"]
        return options

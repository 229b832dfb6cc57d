"""Tables. Grafana makes a column of each label, and one of each query's values."""

from collections.abc import Sequence
from dataclasses import dataclass

from _boards import SOURCE, board_url
from _panels import Words, mappings, query, setting
from grafana_foundation_sdk.builders import table as builders
from grafana_foundation_sdk.builders.common import TableSortByFieldState
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

JOB_URL = board_url("ccld-job") + "&var-job=${__data.fields.attempt_id}&${__url_time_range}"


@dataclass(frozen=True)
class Column:
    """One without a title is hidden, and is there for links to read."""

    field: str
    title: str = ""
    unit: str = ""
    words: Words | None = None
    link: tuple[str, str] | None = None  # its title and address; with just one, a click follows it
    width: int = 0


def table(
    title: str, meaning: str, expressions: Sequence[str], columns: Sequence[Column], *, empty: str, order: str
) -> builders.Panel:
    """With several queries, values are in `Value #A` and so on. `order` is a title, after `-` for descending."""
    panel = builders.Panel().title(title).description(meaning).datasource(SOURCE).span(24).height(8).no_value(empty)
    for place, expression in enumerate(expressions):
        panel.with_target(query(expression, place).instant().format(PromQueryFormat.TABLE))
    fields = [column.field for column in columns]
    steps: dict[str, object] = {"merge": {}} if len(expressions) > 1 else {}
    steps["filterFieldsByName"] = {"include": {"names": fields}}
    steps["organize"] = {"indexByName": {field: place for place, field in enumerate(fields)}}
    for name, options in steps.items():
        panel.with_transformation(models.DataTransformerConfig(id_val=name, options=options))
    for column in columns:
        panel.override_by_name(column.field, _settings(column))
    return panel.sort_by([TableSortByFieldState().display_name(order.lstrip("-")).desc(order.startswith("-"))])


def _settings(column: Column) -> list[models.DynamicConfigValue]:
    if not column.title:  # Grafana has renamed this setting, and passes over the name that it does not know
        return [setting("custom.hidden", True), setting("custom.hideFrom.viz", True)]
    # The text for an empty table would also fill each empty cell.
    settings = [setting("displayName", column.title), setting("noValue", "\N{EN DASH}")]
    if column.unit:
        settings.append(setting("unit", column.unit))
    if column.words:
        settings.append(setting("mappings", mappings(column.words)))
        settings.append(setting("color", {"mode": "fixed", "fixedColor": "text"}))
        settings.append(setting("custom.cellOptions", {"type": "color-text"}))
    if column.link:
        title, url = column.link
        settings.append(setting("links", [{"title": title, "url": url, "targetBlank": not url.startswith("/")}]))
    if column.width:
        settings.append(setting("custom.width", column.width))
    return settings

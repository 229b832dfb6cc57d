"""Builders for table panels. Grafana makes one column for each label, and one for each query's values."""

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
    """A table's column. A column with no title is hidden, but links can still use its value."""

    field: str
    title: str = ""
    unit: str = ""
    words: Words | None = None
    link: tuple[str, str] | None = None  # the title and address of the link that a click on a cell opens
    width: int = 0


def table(
    title: str, meaning: str, expressions: Sequence[str], columns: Sequence[Column], *, empty: str, order: str
) -> builders.Panel:
    """Build a table panel, sorted by the column titled `order` (descending after a `-`).

    With several queries, their values are in the fields `Value #A`, `Value #B` and so on.
    """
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
    if not column.title:  # Grafana has renamed this setting, and ignores the name that it does not know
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

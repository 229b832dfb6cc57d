"""Builders for Grafana's number, graph and timeline panels."""

from collections.abc import Mapping

from _boards import SOURCE
from grafana_foundation_sdk.builders import common, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders.dashboard import FieldColor, ThresholdsConfig
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

Words = Mapping[str, tuple[str, str]]  # maps a value to the text and the colour to show for it


def query(expression: str, place: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(chr(ord("A") + place)).expr(expression)


def mappings(words: Words) -> list[models.ValueMapping]:
    results = {
        value: models.ValueMappingResult(text=text, color=colour, index=place)
        for place, (value, (text, colour)) in enumerate(words.items())
    }
    return [models.ValueMap(options=results)]


def setting(name: str, value: object) -> models.DynamicConfigValue:
    return models.DynamicConfigValue(id_val=name, value=value)


def number(title: str, meaning: str, expression: str, *, alarm: str = "", words: Words | None = None) -> stat.Panel:
    """Build a panel that shows one number. With `alarm`, 0 is green, more has that colour, and unknown has none."""
    steps = [models.Threshold(color="text")]
    if alarm:
        steps += [models.Threshold(0, "green"), models.Threshold(0.001, alarm)]
    panel = (
        stat.Panel()
        .title(title)
        .description(meaning)
        .datasource(SOURCE)
        .with_target(query(expression).instant())
        .span(4)
        .height(3)
        .unit("locale")
        .no_value("unknown")
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_scheme(FieldColor().mode(models.FieldColorModeId.THRESHOLDS))
        .thresholds(ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    )
    return panel.mappings(mappings(words)) if words else panel


def graph(
    title: str, meaning: str, unit: str, lines: Mapping[str, str], colours: Mapping[str, str] | None = None
) -> timeseries.Panel:
    """Build a time series panel. `lines` maps each legend to its query."""
    legend = common.VizLegendOptions().show_legend(len(lines) > 1 or "{{" in next(iter(lines)))
    panel = (
        timeseries.Panel()
        .title(title)
        .description(meaning)
        .datasource(SOURCE)
        .span(12)
        .height(8)
        .unit(unit)
        .min(0)
        .line_width(2)
        .show_points(options.VisibilityMode.NEVER)
        .legend(legend.display_mode(options.LegendDisplayMode.LIST).placement(options.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    )
    for place, (name, expression) in enumerate(lines.items()):
        panel.with_target(query(expression, place).range().legend_format(name))
    for name, colour in (colours or {}).items():
        panel.override_by_name(name, [setting("color", {"mode": "fixed", "fixedColor": colour})])
    return panel


def counts(title: str, meaning: str, name: str, expression: str, colours: Mapping[str, str]) -> timeseries.Panel:
    """Build a stacked graph of counts. It draws no lines, because a zero count's line would run along the top."""
    return (
        graph(title, meaning, "locale", {name: expression}, colours)
        .decimals(0)
        .line_width(0)
        .fill_opacity(70)
        .line_interpolation(options.LineInterpolation.STEP_AFTER)
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL).group("A"))
    )


def timeline(title: str, meaning: str, name: str, expression: str, words: Words) -> statetimeline.Panel:
    return (
        statetimeline.Panel()
        .title(title)
        .description(meaning)
        .datasource(SOURCE)
        .with_target(query(expression).range().legend_format(name))
        .span(24)
        .height(6)
        .mappings(mappings(words))
        # In threshold mode, this panel would show the thresholds' ranges in place of the words.
        .color_scheme(FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text"))
        .merge_values(True)
        .legend(common.VizLegendOptions().show_legend(False))
    )

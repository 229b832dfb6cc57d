"""The parts that all dashboards share: the title, the variables and the links above the panels."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, DashboardLink, DatasourceVariable, QueryVariable
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import DataSourceRef

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_TITLES = {"ccld-fleet": "Fleet", "ccld-job": "Job", "ccld-health": "Health"}


def board(uid: str, description: str, page_path: str = "/#/") -> Dashboard:
    """Start a dashboard. The caller must add the variable `page`, which holds the status page's address."""
    others = [link(title, board_url(other)).keep_time(True) for other, title in _TITLES.items() if other != uid]
    return (
        Dashboard(f"ccld / {_TITLES[uid]}")
        .uid(uid)
        .description(description)
        .tags(["ccld"])
        .annotations([])
        .time("now-3h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .links([*others, link("Status page", "${page:raw}" + page_path).icon("external link").target_blank(True)])
    )


def board_url(uid: str) -> str:
    return f"/d/{uid}?${{datasource:queryparam}}"


def link(title: str, url: str) -> DashboardLink:
    made = DashboardLink(title).type(models.DashboardLinkType.LINK).icon("dashboard").url(url)
    made.build().placement = None  # type: ignore[assignment]  # the SDK's default hides the link in a menu
    return made


def variable(name: str, query: str) -> QueryVariable:
    renewed = models.VariableRefresh.ON_TIME_RANGE_CHANGED
    return QueryVariable(name).datasource(SOURCE).query(query).definition(query).refresh(renewed)


def hidden_label(label: str, series: str) -> QueryVariable:
    return variable(label, f"label_values({series}, {label})").hide(models.VariableHide.HIDE_VARIABLE)

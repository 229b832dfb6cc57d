// The view of blamed hosts. Those blamed in the most jobs are first.

import { get, optional } from "../core/api.js";
import { h } from "../core/dom.js";
import { drainCommand, noCommand } from "../widgets/drain.js";
import { choice, filter, host, name, note, pager, panel, table } from "../widgets/parts.js";
import { diagnosisLink, jobLink } from "../core/routes.js";
import { title as verdictTitle } from "../widgets/verdicts.js";
import { ago, number, spoken, time } from "../core/words.js";

const HOSTS_A_PAGE = 50;

export function load({ options: { host, remedy, cursor } }) {
  return optional(get("v1/hosts", { host: host?.trim(), remedy, cursor, limit: HOSTS_A_PAGE }));
}

export const title = (_, { options }) => options.host || "Hosts";

export function render({ hosts = [], next, missing }, { options }) {
  const remedies = [
    [null, "All"],
    ["drain_host", "To drain"],
  ];
  const wanted = options.host?.trim();
  const nobody = options.remedy || options.cursor ? "No host matches." : "No host has been blamed.";
  const none = wanted ? ["No matching diagnosis blames ", name(wanted), "."] : nobody;
  return [
    h(
      "div.heading",
      h("h1", "Blamed hosts"),
      h(
        "div.controls",
        filter("host", options, "Exact host name"),
        choice("remedy", options, "Remedy", remedies, { cursor: null }),
      ),
    ),
    note(
      "A host is blamed when a culprit ran on it, or its network port went down. Often the job's own code is the ",
      "cause: only “Drain” means that the hardware is at fault. ccld does not know whether a host has been drained ",
      "or repaired since.",
    ),
    hosts.length ? table(HOST_COLUMNS, hosts, (one) => one.host) : h("p.panel", missing ?? none),
    pager(options.cursor, next, ["First", "Next"]),
    wanted && hosts.map(record),
  ];
}

function record({ host, latest, drain_hosts: nodes }) {
  const reason = latest.find((one) => one.remedy === "drain_host");
  return panel(
    "Latest diagnoses",
    reason && (drainCommand(nodes, reason) || noCommand([host])),
    table(DIAGNOSIS_COLUMNS, latest, (one) => one.id),
  );
}

const verdict = (one) => h("a", { href: diagnosisLink(one.id) }, verdictTitle(one));

const HOST_COLUMNS = [
  { title: "Host", cell: (one) => host(one.host) },
  {
    title: "Remedy",
    cell: (one) => (one.remedy === "drain_host" ? h("span.chip.critical", "Drain") : h("span.quiet", "Investigate")),
  },
  { title: "Latest", cell: (one) => one.latest.slice(0, 1).map(verdict) },
  { title: "Jobs", look: "figure", cell: (one) => number(one.jobs) },
  { title: "Diagnoses", look: "figure wide", cell: (one) => number(one.convictions) },
  { title: "Open", look: "figure wide", cell: (one) => number(one.open) },
  { title: "Last blamed", look: "figure wide", cell: (one) => ago(one.last_convicted_at) },
];

const DIAGNOSIS_COLUMNS = [
  { title: "Diagnosis", cell: verdict },
  { title: "Job", cell: (one) => h("a", { href: jobLink(one.job) }, name(one.job)) },
  { title: "Remedy", look: "wide", cell: (one) => spoken(one.remedy) },
  { title: "Detected", look: "figure", cell: (one) => time(one.detected_at) },
];

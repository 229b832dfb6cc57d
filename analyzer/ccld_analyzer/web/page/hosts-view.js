// Hosts that have held culprits, those in the most jobs first.

import { get, optional } from "./api.js";
import { h } from "./dom.js";
import { drainCommand } from "./drain.js";
import { choice, filter, host, name, note, pager, panel, table } from "./parts.js";
import { diagnosisLink, jobLink } from "./routes.js";
import { title as verdictTitle } from "./verdicts.js";
import { ago, number, spoken, time } from "./words.js";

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
  const nobody = options.remedy || options.cursor ? "No host matches." : "No host has been convicted.";
  const none = wanted ? ["ccld has no such conviction of ", name(wanted), "."] : nobody;
  return [
    h(
      "div.heading",
      h("h1", "Convicted hosts"),
      h(
        "div.controls",
        filter("host", options, "A host's whole name"),
        choice("remedy", options, "Remedy", remedies, { cursor: null }),
      ),
    ),
    note(
      "A host is convicted when a culprit ran on it, or its port went down. A culprit is often the job's own doing: ",
      "only “Drain” means lasting evidence against its hardware. ccld does not know whether a host has been drained ",
      "or repaired since.",
    ),
    hosts.length ? table(HOST_COLUMNS, hosts, (one) => one.host) : h("p.panel", missing ?? none),
    pager(options.cursor, next, ["First", "Next"]),
    wanted && hosts.map(record),
  ];
}

function record({ host, latest }) {
  const reason = latest.find((one) => one.remedy === "drain_host");
  return panel(
    "Latest convictions",
    reason && drainCommand([host], reason),
    table(CONVICTION_COLUMNS, latest, (one) => one.id),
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
  { title: "Convictions", look: "figure wide", cell: (one) => number(one.convictions) },
  { title: "Open", look: "figure wide", cell: (one) => number(one.open) },
  { title: "Last convicted", look: "figure wide", cell: (one) => ago(one.last_convicted_at) },
];

const CONVICTION_COLUMNS = [
  { title: "Diagnosis", cell: verdict },
  { title: "Job", cell: (one) => h("a", { href: jobLink(one.job) }, name(one.job)) },
  { title: "Remedy", look: "wide", cell: (one) => spoken(one.remedy) },
  { title: "Detected", look: "figure", cell: (one) => time(one.detected_at) },
];

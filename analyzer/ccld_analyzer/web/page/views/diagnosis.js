// The view of one diagnosis: what to do, which ranks are named, and the evidence.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { drainCommand, noCommand } from "../widgets/drain.js";
import { bulletPanel, facts, host, name, note, panel, table, trail } from "../widgets/parts.js";
import { jobLink } from "../core/routes.js";
import { stacks, where } from "../widgets/stacks.js";
import * as verdicts from "../widgets/verdicts.js";
import { waits } from "../widgets/waits.js";
import { count, joined, number, percent, spoken, time } from "../core/words.js";

const RANKS_LISTED = 64;
const REMEDIES = {
  drain_host: "Drain the host",
  restart_job: "Restart the job",
  fix_code: "Fix the code",
  investigate: "Investigate",
};
const ROLE_NOTES = {
  suspect: "ccld cannot tell which of these ranks is at fault. None is blamed, so do not drain a host on this alone.",
  concerned: "Nothing is broken here.",
};
const PORT_NOTE = "The host's network port is at fault. ccld cannot tell which of these ranks use it.";

export const load = (route) => get(`v1/diagnoses/${encodeURIComponent(route.name)}`);
export const title = (diagnosis) => `${verdicts.title(diagnosis)} · ${diagnosis.job}`;

// A port that is down blames its host, though the ranks there are only suspects.
const isPortDown = (one) => one.class === "hardware_fault" && one.remedy === "drain_host" && !one.culprits.length;

export function render(diagnosis) {
  const sides = verdicts.sides(diagnosis);
  const notes = isPortDown(diagnosis) ? { ...ROLE_NOTES, suspect: PORT_NOTE } : ROLE_NOTES;
  const panelOf = (side) => named(side, notes[side.role]);
  const job = jobLink(diagnosis.job, diagnosis.attempt);
  return [
    trail(h("a", { href: job }, name(diagnosis.job), diagnosis.attempt > 0 && `, attempt ${diagnosis.attempt}`)),
    h(
      `div.card.lead.${verdicts.tone(diagnosis)}`,
      h(
        "h1",
        verdicts.badge(diagnosis),
        verdicts.title(diagnosis),
        !verdicts.isOpen(diagnosis) && h("span.quiet", spoken(diagnosis.resolution ?? "resolved")),
      ),
      h("p.summary", diagnosis.summary),
      h(
        "p.about",
        joined([
          h("code", verdicts.code(diagnosis)),
          verdicts.standing(diagnosis),
          h("a", { href: job }, "heat\u00a0map"),
        ]),
      ),
    ),
    h("div.pair", action(diagnosis), h("div.column", sides.length ? sides.map(panelOf) : nobody(diagnosis))),
    where(diagnosis),
    stacks(sides),
    waits(diagnosis, sides),
    h("div.pair", bulletPanel("Evidence", diagnosis.evidence.map(verdicts.prose)), path(diagnosis)),
    h("div.panel.record", record(diagnosis)),
  ];
}

function action(diagnosis) {
  const hosts = diagnosis.drain_hosts;
  const recovered = diagnosis.resolution === "recovered" && !hosts.length;
  const remedy = hosts.length ? ["Drain ", joined(hosts.map(name), ", ")] : REMEDIES[diagnosis.remedy];
  const blamed = isPortDown(diagnosis) ? diagnosis.suspects : diagnosis.culprits;
  const leftOut = new Set(blamed.map((one) => one.host).filter((one) => one && !hosts.includes(one)));
  return panel(
    "What to do",
    h("p.headline", recovered ? "The job has recovered" : verdicts.isFault(diagnosis) ? remedy : "Nothing is broken"),
    h("p", recovered && "During the fault, the advice was: ", verdicts.prose(diagnosis.action)),
    drainCommand(hosts, diagnosis),
    diagnosis.remedy === "drain_host" && !recovered && noCommand([...leftOut]),
  );
}

function nobody(diagnosis) {
  const why = verdicts.isFault(diagnosis)
    ? "The evidence points to no rank, so do not drain a host."
    : "This concerns the whole job.";
  return panel("No rank is named", h("p", why));
}

function named(side, caveat) {
  const [first] = side.named;
  const columns = COLUMNS.filter((column) => side.named.some((one) => column.cell(one) !== null));
  const one = facts([
    ["pid", first.pid],
    ["GPU", first.gpu_index],
    ["PCI", first.pci],
    ["NIC", first.nic],
    ["GPU's UUID", first.gpu],
  ]);
  return h(
    `section.panel.named.${side.role}`,
    { key: side.role },
    h("h2", verdicts.roleWord(side.role, side.named.length)),
    h(
      "p.headline",
      side.named.length > 1 ? verdicts.whereabouts(side) : [`rank ${first.rank ?? "unknown"} on `, host(first.host)],
    ),
    caveat && note(caveat),
    side.named.length === 1
      ? one
      : h(
          "details",
          { open: side.named.length <= 2 },
          h("summary", `Hosts, GPUs and pids of ${count(side.named.length, "rank")}`),
          table(columns, side.named.slice(0, RANKS_LISTED), (rank) => rank.rank),
          side.named.length > RANKS_LISTED && note(`And ${number(side.named.length - RANKS_LISTED)} more.`),
        ),
  );
}

const COLUMNS = [
  { title: "Rank", cell: (one) => one.rank },
  { title: "Host", cell: (one) => one.host && host(one.host) },
  { title: "pid", cell: (one) => one.pid },
  { title: "GPU", cell: (one) => (one.gpu_index === null ? null : h("span", { title: one.gpu }, one.gpu_index)) },
  { title: "PCI", look: "wide", cell: (one) => one.pci },
  { title: "NIC", cell: (one) => one.nic },
];

function path(diagnosis) {
  const step = (line) => {
    const end = line.indexOf("? ") + 1;
    return h("li", h("span.quiet", line.slice(0, end)), h("div", line.slice(end).trim()));
  };
  const verdict = h("li.verdict", h("code", verdicts.code(diagnosis)));
  return panel("How ccld decided", h(`ol.path.${verdicts.tone(diagnosis)}`, diagnosis.path.map(step), verdict));
}

function record(diagnosis) {
  return facts([
    ["Began", time(diagnosis.started_at)],
    ["Detected", time(diagnosis.detected_at)],
    diagnosis.resolved_at ? ["Resolved", time(diagnosis.resolved_at)] : ["Updated", time(diagnosis.updated_at)],
    ["Cost", diagnosis.slowdown !== null && `${percent(diagnosis.slowdown)} of step time`],
    ["Communicator", diagnosis.communicator && name(diagnosis.communicator)],
    ["Remedy", h("code", diagnosis.remedy)],
    ["Id", h("code", diagnosis.id)],
  ]);
}

// One diagnosis: what to do and to whom, then why.

import { get } from "./api.js";
import { h } from "./dom.js";
import { convictsSuspectsHosts, drainCommand, hostsToDrain } from "./drain.js";
import { facts, host, name, note, panel, table, trail } from "./parts.js";
import { jobLink } from "./routes.js";
import { stacks } from "./stacks.js";
import * as verdicts from "./verdicts.js";
import { waits } from "./waits.js";
import { count, joined, number, percent, spoken, time } from "./words.js";

const RANKS_LISTED = 64;
const REMEDIES = { restart_job: "Restart the job", fix_code: "Fix the code", investigate: "Investigate" };
const ROLE_NOTES = {
  suspect: "The evidence cannot separate these. None is convicted, so do not drain a host on this alone.",
  concerned: "Nothing is broken here.",
};
const PORT_NOTE = "The evidence is against the host's port. It does not show which of these ranks use it.";

export const load = (route) => get(`v1/diagnoses/${encodeURIComponent(route.name)}`);
export const title = (diagnosis) => `${verdicts.title(diagnosis)} · ${diagnosis.job}`;

export function render(diagnosis) {
  const sides = verdicts.sides(diagnosis);
  const notes = convictsSuspectsHosts(diagnosis) ? { ...ROLE_NOTES, suspect: PORT_NOTE } : ROLE_NOTES;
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
    stacks(sides),
    waits(diagnosis, sides),
    h("div.pair", evidence(diagnosis), path(diagnosis)),
    h("div.panel.record", record(diagnosis)),
  ];
}

function action(diagnosis) {
  const hosts = hostsToDrain(diagnosis);
  const recovered = diagnosis.resolution === "recovered" && !hosts.length;
  const remedy = hosts.length ? ["Drain ", joined(hosts.map(name), ", ")] : REMEDIES[diagnosis.remedy];
  return panel(
    "What to do",
    h("p.headline", recovered ? "The job has recovered" : verdicts.isFault(diagnosis) ? remedy : "Nothing is broken"),
    h("p", recovered && "While it lasted, the advice was: ", verdicts.prose(diagnosis.action)),
    drainCommand(hosts, diagnosis),
  );
}

function nobody(diagnosis) {
  const why = verdicts.isFault(diagnosis)
    ? "The evidence points at no rank, so drain nothing."
    : "It concerns the whole job.";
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

function evidence(diagnosis) {
  const lines = diagnosis.evidence.map((line) => h("li", verdicts.prose(line)));
  return panel("Evidence", h("ul.evidence", lines));
}

function path(diagnosis) {
  const step = (line) => {
    const end = line.indexOf("? ") + 1;
    return h("li", h("span.quiet", line.slice(0, end)), h("div", line.slice(end).trim()));
  };
  const verdict = h("li.verdict", h("code", verdicts.code(diagnosis)));
  return panel("The decision tree's path", h(`ol.path.${verdicts.tone(diagnosis)}`, diagnosis.path.map(step), verdict));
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

// Short forms of a diagnosis: title, badge, chip and card. Only an open fault gets a bright colour.

import { h } from "../core/dom.js";
import { drainCommand } from "./drain.js";
import { name } from "./parts.js";
import { diagnosisLink, jobLink } from "../core/routes.js";
import { ago, between, capital, count, joined, rankSet, ranks, spoken } from "../core/words.js";

const HOSTS_SHOWN = 3;
const SEVERITIES = ["critical", "warning", "info"];

// Keys are members of `Verdict` in schema/verdicts.py. A verdict with no title here shows its cause.
const TITLES = {
  "not_entered/stalled": "Stalled",
  "not_entered/busy": "Busy with other work",
  "not_entered/frozen": "Frozen",
  "not_entered/exited": "Exited",
  "not_entered/never_joined": "Never joined",
  "not_entered/device_stalled": "GPU starts nothing",
  "not_entered/all_stalled": "All ranks are idle",
  "not_entered/unknown": "Late for an operation",
  "inconsistent/op_mismatch": "Calls differ",
  "inconsistent/size_mismatch": "Sizes differ",
  "inconsistent/dtype_mismatch": "Data types differ",
  "inconsistent/root_mismatch": "Roots differ",
  "inconsistent/step_mismatch": "Optimizer steps differ",
  "inconsistent/deadlock": "Deadlock",
  "hardware_fault/gpu": "GPU fault",
  "hardware_fault/link": "Dead link",
  "hardware_fault/host": "Silent host",
  "hardware_fault/unknown": "Stuck operation",
  "computation_slow/straggler": "Straggler",
  "computation_slow/throttled": "Throttled GPU",
  "computation_slow/gc": "Garbage collection",
  "computation_slow/cpu_contention": "Too few CPU cores",
  "computation_slow/workload_imbalance": "Uneven work",
  "communication_slow/link": "Slow link",
  "communication_slow/launch_overhead": "Launch overhead",
  "communication_slow/unknown": "Slow transfers",
  "mixed_slow/straggler": "Straggler and slow link",
  "undetermined/telemetry_missing": "Telemetry missing",
  "undetermined/insufficient_evidence": "Undetermined hang",
};

export const code = (diagnosis) => `${diagnosis.class}/${diagnosis.cause}`;
export const title = (diagnosis) => TITLES[code(diagnosis)] ?? capital(spoken(diagnosis.cause));
export const isFault = (diagnosis) => diagnosis.severity !== "info";
export const isOpen = (diagnosis) => diagnosis.state === "open";
export const severityOf = ({ severity }) => (SEVERITIES.includes(severity) ? severity : "warning");
export const tone = (diagnosis) => (isOpen(diagnosis) ? severityOf(diagnosis) : "past");

/** Group the named ranks by role. "concerned" is any rank that a diagnosis of severity info names. */
export function sides(diagnosis) {
  const { culprits, suspects } = diagnosis;
  const roles = isFault(diagnosis)
    ? { culprit: culprits, suspect: suspects }
    : { concerned: [...culprits, ...suspects] };
  return Object.entries(roles)
    .filter(([, named]) => named.length)
    .map(([role, named]) => ({ role, named, set: rankSet(named.map((one) => one.rank)) }));
}

export function roleWord(role, howMany) {
  return role === "concerned" ? "Concerns" : capital(role) + (howMany > 1 ? "s" : "");
}

/** Describe where ranks are, such as "rank 3 on node-a". */
export function whereabouts({ named, set }) {
  const hosts = [...new Set(named.map((one) => one.host).filter(Boolean))];
  const where = hosts.length > HOSTS_SHOWN ? count(hosts.length, "host") : joined(hosts.map(name), ", ");
  return [set.count ? ranks(set, 3) : "an unknown rank", hosts.length > 0 && [" on ", where]];
}

/** Sort diagnoses: open first, then the most severe, then those with a host to drain. Ties keep their order. */
export function byUrgency(diagnoses) {
  const key = (one) => 10 * !isOpen(one) + 2 * SEVERITIES.indexOf(severityOf(one)) + (one.remedy !== "drain_host");
  return [...diagnoses].sort((one, other) => key(one) - key(other));
}

export const badge = (diagnosis) => h(`span.badge.${tone(diagnosis)}`, diagnosis.severity);

export function chip(diagnosis) {
  const [side] = sides(diagnosis);
  return h(
    `a.chip.${tone(diagnosis)}`,
    { key: diagnosis.id, href: diagnosisLink(diagnosis.id) },
    title(diagnosis),
    side?.role === "culprit" && side.set.count > 0 && `, ${ranks(side.set, 1)}`,
    diagnosis.resolution === "recovered" && " (recovered)",
  );
}

export function standing(diagnosis) {
  if (isOpen(diagnosis)) return ["began ", ago(diagnosis.started_at)];
  const ending = diagnosis.resolution === "job_ended" ? "the job ended" : spoken(diagnosis.resolution ?? "resolved");
  return [`${ending} `, ago(diagnosis.resolved_at), `, after ${between(diagnosis.started_at, diagnosis.resolved_at)}`];
}

export function jobName(job) {
  const key = job.name && job.name !== job.job && h("span.quiet", " ", name(job.job));
  return [h("a.job", { href: jobLink(job.job, job.attempt) }, name(job.name || job.job)), key];
}

/** Build a diagnosis's card. If `job` is given, the card also names the job. */
export function card(diagnosis, job) {
  const [side] = sides(diagnosis);
  const hosts = diagnosis.drain_hosts;
  const lasting = diagnosis.resolution !== "recovered" || hosts.length > 0;
  const headline = [title(diagnosis), side && [side.role === "suspect" ? ": suspect " : ": ", whereabouts(side)]];
  const drain = h("div.drain", h("strong", "Drain ", joined(hosts.map(name), ", ")), drainCommand(hosts, diagnosis));
  return h(
    `article.card.${tone(diagnosis)}`,
    { key: diagnosis.id },
    h(
      "div.heading",
      h("h3", badge(diagnosis), h("a", { href: diagnosisLink(diagnosis.id) }, headline)),
      h("p.about", joined([job && jobName(job), standing(diagnosis)])),
    ),
    h("p.summary", diagnosis.summary),
    lasting && h("p.action", h("b", "Do:"), " ", prose(diagnosis.action)),
    hosts.length > 0 && drain,
  );
}

/** Render one of the analyzer's sentences, with its `backticks` as code. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", part) : part));

export const allClear = (headline, ...more) => h("div.card.clear", h("h3", headline), h("p.about", more));

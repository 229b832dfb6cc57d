// The front page: what is wrong now, then the jobs.

import { get, list, now } from "../core/api.js";
import { h } from "../core/dom.js";
import { filter, host, name, note, pager, section, table } from "../widgets/parts.js";
import { allClear, byUrgency, card, chip, isFault, jobName } from "../widgets/verdicts.js";
import { ago, between, count, joined, number, time } from "../core/words.js";

const ENDED_A_PAGE = 15;
const ENDED_SEARCHED = 1000;
const CARDS_SHOWN = 30;
const HOSTS_RECALLED = 20;
const CHIPS_SHOWN = 3;
const DAY_MS = 24 * 3600 * 1000;
// This long after an attempt ends, its diagnoses no longer change, so they are not requested again.
const SETTLED_MS = 30_000;

const idOf = (item) => `${item.attempt} ${item.job}`;
let settled = new Map();

/** Return how long a job has run. A silent job may have ended, so count only up to its last report. */
export const lasted = (job) => job.started_at && between(job.started_at, job.ended_at ?? job.last_heard_at);

export async function load({ options }) {
  const [open, running, silent, ended, drained] = await Promise.all([
    list("diagnoses", { state: "open" }),
    list("jobs", { state: "running" }),
    list("jobs", { state: "silent" }),
    options.filter?.trim()
      ? search(options)
      : get("v1/jobs", { state: "ended", limit: ENDED_A_PAGE, cursor: options.cursor }),
    blamedHosts(),
  ]);
  const past = await Promise.all(ended.jobs.map(async (job) => [idOf(job), await diagnosesOf(job)]));
  settled = new Map(past.filter((_, place) => now() - Date.parse(ended.jobs[place].ended_at) > SETTLED_MS));
  return { open, live: [...running.items, ...silent.items], ended, past: new Map(past), drained };
}

/** Load the hosts to drain. This needs the database; if that is down, the page must still show open faults. */
async function blamedHosts() {
  try {
    return await get("v1/hosts", {
      remedy: "drain_host",
      since: new Date(now() - DAY_MS).toISOString(),
      limit: HOSTS_RECALLED,
    });
  } catch (error) {
    if (error.status !== 503) throw error;
    return { hosts: [], missing: error.message };
  }
}

async function diagnosesOf({ job, attempt }) {
  return settled.get(idOf({ job, attempt })) ?? (await get("v1/diagnoses", { job, attempt, limit: 10 })).diagnoses;
}

/** Search ended jobs. REST matches only whole values, so partial matches are found only among the latest jobs. */
async function search(options) {
  const text = options.filter.trim();
  const asked = [{ limit: ENDED_SEARCHED }, { job: text }, { name: text }, { user: text }];
  const pages = await Promise.all(asked.map((where) => get("v1/jobs", { state: "ended", ...where })));
  const found = new Map(pages.flatMap((page) => page.jobs).map((job) => [idOf(job), job]));
  const jobs = [...found.values()].filter(matching(text));
  const first = Number(options.cursor) || 0;
  return {
    jobs: jobs.slice(first, first + ENDED_A_PAGE),
    next: first + ENDED_A_PAGE < jobs.length && first + ENDED_A_PAGE,
  };
}

function matching(text = "") {
  const wanted = text.trim().toLowerCase();
  return (job) => [job.job, job.name, job.user].some((field) => field?.toLowerCase().includes(wanted));
}

export const diagnoses = ({ open, past }) => [...open.items, ...[...past.values()].flat()];

export function title({ open }) {
  const faults = open.items.filter(isFault).length;
  return faults ? `(${faults}) Jobs` : "Jobs";
}

export function render({ open, live, ended, past, drained }, { options }) {
  const urgent = byUrgency(open.items);
  const ofLive = (job) => urgent.filter((diagnosis) => idOf(diagnosis) === idOf(job));
  const troubled = new Set(urgent.filter(isFault).map(idOf));
  const shown = live
    .filter(matching(options.filter))
    .sort((one, other) => troubled.has(idOf(other)) - troubled.has(idOf(one)));
  const none = options.filter ? "No job matches the filter." : "None.";
  return [
    faultsNow(urgent.filter(isFault), open.more, live),
    stillToDrain(drained, urgent.flatMap((one) => one.drain_hosts)),
    h("div.heading", h("h2", "Running jobs"), filter("filter", options, "Filter by job, name or user")),
    shown.length ? table(liveColumns(ofLive), shown, idOf) : note(none),
    section(
      "Ended jobs",
      ended.jobs.length ? table(endedColumns(past), ended.jobs, idOf) : note(none),
      pager(options.cursor, ended.next, ["Newest", "Older"]),
    ),
  ];
}

function faultsNow(faults, more, live) {
  const running = live.filter((job) => job.state === "running");
  const watched = count(
    running.reduce((sum, job) => sum + job.ranks_seen, 0),
    "rank",
  );
  const calm = running.length
    ? allClear("No fault is open", `Watching ${watched} in ${count(running.length, "job")}.`)
    : note("No job is reporting. Start one with ", h("code", "ccld run -- COMMAND"), ", or check the agents.");
  const cards = faults
    .slice(0, CARDS_SHOWN)
    .map((one) => card(one, live.find((job) => idOf(job) === idOf(one)) ?? one));
  return h(
    "section.faults",
    h("h1.unseen", "Jobs"),
    faults.length ? h("h2.large", count(faults.length, "open fault"), more && " or more") : h("h2.unseen", "Faults"),
    faults.length ? cards : calm,
    faults.length > CARDS_SHOWN && note("The other faults are listed below, next to their jobs."),
  );
}

/** List hosts to drain that no card shows. A failed GPU ends its job and its diagnosis, but the host stays broken. */
function stillToDrain({ hosts: all, next, missing }, onCards) {
  if (missing) return h("p.reminder", h("b", "Earlier jobs and blamed hosts may be missing. "), missing);
  const hosts = all.filter((item) => !onCards.includes(item.host));
  if (!hosts.length) return null;
  const one = (item) => [host(item.host), " (", ago(item.last_convicted_at), ")"];
  return h(
    "p.reminder",
    h("b", "Hardware blamed in the last day: "),
    joined(hosts.map(one), ", "),
    next && " and more, under Hosts",
  );
}

const JOB = {
  title: "Job",
  cell: (job) => [jobName(job), job.attempt > 0 && h("span.quiet", ` attempt ${job.attempt}`)],
};
const USER = { title: "User", look: "wide", cell: (job) => name(job.user ?? "–") };
const RANKS = { title: "Ranks", look: "figure", cell: rankCount };

export function rankCount({ ranks_seen: seen, world_size: size }) {
  return size > seen ? `${number(seen)} of ${number(size)}` : number(seen);
}

function chips(diagnoses) {
  return [byUrgency(diagnoses).slice(0, CHIPS_SHOWN).map(chip), diagnoses.length > CHIPS_SHOWN && "…"];
}

function liveColumns(diagnosesOf) {
  const status = (job) => [
    job.state === "silent"
      ? h("span.chip.past", "No agent reports it")
      : !diagnosesOf(job).some(isFault) && h("span.fine", "No fault"),
    chips(diagnosesOf(job)),
  ];
  const age = { title: "Running for", look: "figure wide", cell: lasted };
  const started = { title: "Started", look: "figure wide", cell: (job) => time(job.started_at) };
  return [{ ...JOB, look: "first" }, { title: "Status", look: "status", cell: status }, USER, RANKS, age, started];
}

function endedColumns(past) {
  const found = (job) => (past.get(idOf(job)).length ? chips(past.get(idOf(job))) : h("span.quiet", "None"));
  const age = { title: "Ran for", look: "figure wide", cell: lasted };
  const ended = { title: "Ended", look: "figure wide", cell: (job) => time(job.ended_at) };
  return [{ ...JOB, look: "first" }, { title: "Diagnoses", look: "status", cell: found }, USER, RANKS, age, ended];
}

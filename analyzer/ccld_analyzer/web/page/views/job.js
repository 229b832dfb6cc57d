// The view of one job attempt: its diagnoses, its ranks over time and now, and where its time goes.

import { Failure, get, list, now, optional } from "../core/api.js";
import { h } from "../core/dom.js";
import { loadHeat } from "../heat/data.js";
import { heatSection } from "../heat/section.js";
import { lasted, rankCount } from "./jobs.js";
import { bulletPanel, facts, name, section, table, trail } from "../widgets/parts.js";
import { loadPlans, plansSection } from "../job/plans.js";
import { loadRanks, ranksSection } from "../job/ranks.js";
import { jobLink } from "../core/routes.js";
import { timeSection } from "../job/time.js";
import { allClear, byUrgency, card, isFault, isOpen } from "../widgets/verdicts.js";
import { number, time } from "../core/words.js";

const ATTEMPTS_SHOWN = 20;
const PAST_SHOWN = 3;
// The analyzer keeps an ended job's ranks for this long, and refuses later requests for them.
const RANKS_KEPT_MS = 15 * 60_000;

export async function load({ name: key, options }) {
  // A browser removes "." and ".." from a path, however they are encoded.
  const path = /^\.\.?$/.test(key) ? null : `v1/jobs/${encodeURIComponent(key)}`;
  const attempts = await list("jobs", { job: key }, ATTEMPTS_SHOWN);
  const job = await (path ? get(path, { attempt: options.attempt }) : fromLists(key, options.attempt));
  const forgotten = job.ended_at && now() - Date.parse(job.ended_at) > RANKS_KEPT_MS;
  if (!path || forgotten) {
    const missing = path
      ? "An ended job's ranks are kept for 15 minutes."
      : "A browser cannot request the ranks of a job with this key.";
    return { job, attempts, heat: { missing }, spent: job.time };
  }
  const [heat, ranks, spent] = await Promise.all([
    optional(loadHeat(path, job, options)),
    optional(loadRanks(path, job, options)),
    optional(get(`${path}/report`, { attempt: job.attempt })),
  ]);
  return { job, attempts, heat, ranks, spent, plans: await optional(loadPlans(path, job, ranks)) };
}

async function fromLists(key, attempt) {
  const { items } = await list("jobs", { job: key });
  const job = items.find((one) => String(one.attempt) === attempt) ?? items[0];
  if (!job) throw new Failure(404, "No job has that key.");
  return { ...job, diagnoses: (await get("v1/diagnoses", { job: key, attempt: job.attempt })).diagnoses };
}

export const diagnoses = ({ job }) => job.diagnoses;
export const title = ({ job }) => job.name || job.job;

export function render({ job, attempts, heat, ranks, spent, plans }, { options }) {
  const all = byUrgency(job.diagnoses);
  // A fault that ended the job matters as much as an open one.
  const current = all.filter((one) => isOpen(one) || one.resolution === "job_ended");
  const past = all.filter((one) => !current.includes(one)).map((one) => card(one));
  const latest = attempts.items[0];
  return [
    trail(),
    h("div.heading.top", h("h1", name(job.name || job.job), h(`span.chip.${job.state}`, job.state)), about(job)),
    latest?.attempt > job.attempt &&
      h(
        "p.reminder",
        "This job has been restarted. ",
        h("a", { href: jobLink(job.job, latest.attempt) }, `See attempt ${latest.attempt}`),
        ".",
      ),
    h(
      "section.faults",
      h("h2.unseen", "Diagnoses"),
      !current.some(isFault) && calm(job),
      current.map((one) => card(one)),
    ),
    job.blind_spots.length > 0 && bulletPanel("What ccld cannot see in this job", job.blind_spots),
    plans && plansSection(plans, job),
    heatSection(heat, job, options, plans?.plans?.length > 0),
    timeSection(spent),
    past.length > 0 &&
      section(
        "Earlier diagnoses",
        past.slice(0, PAST_SHOWN),
        past.length > PAST_SHOWN &&
          h("details", h("summary", `${past.length - PAST_SHOWN} more`), past.slice(PAST_SHOWN)),
      ),
    attempts.items.length > 1 &&
      section(
        "Attempts",
        table(attemptColumns(job), attempts.items, (one) => one.attempt),
      ),
    ranks && !heat.missing && ranksSection(ranks, job, options),
  ];
}

function calm(job) {
  if (job.state === "running") return allClear("No fault is open");
  const silent = ["No agent reports this job", ", so ccld cannot tell whether it is healthy."];
  return h("p.reminder", job.state === "ended" ? "No fault was open when the job ended." : silent);
}

function about(job) {
  return facts([
    ["Key", job.name && job.name !== job.job && name(job.job)],
    ["Attempt", job.attempt > 0 && job.attempt],
    ["User", job.user && name(job.user)],
    ["Ranks", rankCount(job)],
    ["Started", time(job.started_at)],
    [job.ended_at ? "Ran for" : "Age", lasted(job)],
    ["Operations", number(job.operations)],
    ["Dropped records", job.dropped_records > 0 && number(job.dropped_records)],
  ]);
}

function attemptColumns(shown) {
  const which = ({ job, attempt }) =>
    attempt === shown.attempt
      ? h("b", `${attempt} (shown)`)
      : h("a", { href: jobLink(job, attempt) }, `Attempt ${attempt}`);
  return [
    { title: "Attempt", cell: which },
    { title: "State", cell: (one) => one.state },
    { title: "Ranks", look: "figure wide", cell: rankCount },
    { title: "Started", look: "figure", cell: (one) => time(one.started_at) },
    { title: "Ended", look: "figure", cell: (one) => time(one.ended_at) },
  ];
}

// Planned and measured computing time, for the ranks at the top of the rank table.

import { get } from "../core/api.js";
import { defineChart, h } from "../core/dom.js";
import { figure, table } from "../widgets/parts.js";
import { rankColumn } from "./ranks.js";
import { isFault, isOpen } from "../widgets/verdicts.js";
import { count, number, percent, shortTime } from "../core/words.js";

const RANKS_SHOWN = 16;
const STEPS_SHOWN = 32;
// Healthy ranks differ in speed by up to this share.
const NORMAL_SPREAD = 0.04;

export async function loadPlans(path, job, { ranks = [] }) {
  const shown = ranks.slice(0, RANKS_SHOWN);
  if (!shown.length) return {};
  const where = { attempt: job.attempt, rank: shown.map((one) => one.rank), state: "measured" };
  const { plans } = await get(`${path}/plans`, { ...where, limit: shown.length * STEPS_SHOWN });
  return { ranks: shown, plans };
}

export function plansSection({ ranks, plans = [] }, job) {
  if (!plans.length) return null;
  const steps = [...new Set(plans.map((plan) => plan.step))].slice(0, STEPS_SHOWN).reverse();
  const inStep = (step) => plans.filter((plan) => plan.step === step);
  // Agents report in turn, so the newest steps may lack some ranks.
  const most = Math.max(...steps.map((step) => inStep(step).length));
  const latest = steps.findLast((step) => inStep(step).length === most);
  const byStep = ({ rank }) => new Map(plans.filter((plan) => plan.rank === rank).map((plan) => [plan.step, plan]));
  const rows = ranks.map((rank) => ({ ...rank, own: byStep(rank) })).filter((row) => row.own.size);
  const all = Math.max(job.world_size, job.ranks_seen);
  return h(
    "section.plans",
    h("div.heading", h("h2", "Plans"), legend(job)),
    table(columns(job, steps, latest, plans), rows, (row) => row.rank),
    h(
      "p.quiet.help",
      `The figures on the right are for step ${number(latest)}. `,
      "The trainer gives ranks uneven work on purpose, so a rank is slow only if it exceeds its own plan. ",
      rows.length < all && `These are ${rows.length} of ${count(all, "rank")}, from the top of the rank table.`,
    ),
  );
}

function columns(job, steps, latest, plans) {
  const longest = Math.max(...plans.flatMap((plan) => [plan.measured_seconds, plan.expected_seconds]));
  const blamed = slowRanks(job);
  const bars = ({ rank, own }) =>
    h("plan-bars", { model: { plans: steps.map((step) => own.get(step)), longest, blamed: blamed.has(rank) } });
  const ofLatest = (title, hint, show) =>
    figure(title, "wide", hint, ({ own }) => (own.has(latest) ? show(own.get(latest)) : "–"));
  return [
    rankColumn(job),
    { title: `Computing time in the last ${count(steps.length, "step")}`, look: "bars", cell: bars },
    {
      title: "Speed",
      look: "figure",
      hint: "Recent time per unit of planned work, compared with the other ranks",
      cell: (row) => h(blamed.has(row.rank) ? "b" : "span", speed(row.plan_ratio)),
    },
    ofLatest("Planned", "By the trainer's cost model", (plan) => shortTime(plan.planned_seconds)),
    ofLatest("Measured", "Without communication or waiting", (plan) => shortTime(plan.measured_seconds)),
    ofLatest("Tokens", null, (plan) => number(plan.tokens)),
    ofLatest("Parallel size", "The most ranks that share one sample", (plan) => plan.parallel_size),
    ofLatest("Passes", "Gradient accumulation passes", (plan) => plan.passes),
    ofLatest("Recomputed", "Most layers in one pass", (plan) => `${plan.recomputed_layers} of ${plan.layers}`),
  ];
}

function slowRanks(job) {
  const slowdowns = job.diagnoses.filter((one) => isOpen(one) && isFault(one) && one.slowdown !== null);
  return new Set(slowdowns.flatMap((one) => one.culprits).map((named) => named.rank));
}

function speed(ratio) {
  if (ratio === null) return "–";
  const apart = Math.abs(ratio - 1);
  return apart < NORMAL_SPREAD ? "normal" : `${percent(apart)} ${ratio > 1 ? "slower" : "faster"}`;
}

const legend = (job) =>
  h(
    "div.legend",
    h("span.key", h("i.swatch.more-2"), "within the plan, at the other ranks' speed"),
    h("span.key", h("i.swatch.more-4"), "over the plan"),
    slowRanks(job).size > 0 && h("span.key", h("i.swatch.overrun"), "over the plan, on a culprit"),
  );

defineChart("plan-bars", ({ plans, longest, blamed }, element) => {
  element.classList.toggle("blamed", blamed);
  return plans.map((plan) => (plan ? bar(plan, longest) : h("span")));
});

function bar({ step, planned_seconds: planned, measured_seconds: measured, expected_seconds: expected }, longest) {
  const within = Math.min(measured, expected ?? measured);
  const parts = Object.entries({ beyond: measured - within, within }).map(([name, value]) => {
    const part = h(`i.${name}`);
    part.style.height = `${(100 * value) / (longest || 1)}%`;
    return part;
  });
  const title = `Step ${number(step)}: planned ${shortTime(planned)}, measured ${shortTime(measured)}`;
  return h("span", { title }, parts);
}

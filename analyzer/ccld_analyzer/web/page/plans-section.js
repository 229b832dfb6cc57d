// What a trainer planned for the ranks at the top of the table of ranks, and how they kept to it.

import { get } from "./api.js";
import { h } from "./dom.js";
import { table } from "./parts.js";
import { rankColumn } from "./ranks-table.js";
import { isFault, isOpen } from "./verdicts.js";
import { count, number, percent, shortTime } from "./words.js";

const RANKS_SHOWN = 16;
const STEPS_SHOWN = 32;
// Healthy ranks' paces differ by this much.
const LEVEL = 0.04;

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
      `The figures on the right are of step ${number(latest)}. `,
      "The trainer gives ranks uneven work on purpose, so only time beyond a rank's own plan counts against it. ",
      rows.length < all && `These are ${rows.length} of ${count(all, "rank")}, from the top of the table of ranks.`,
    ),
  );
}

function columns(job, steps, latest, plans) {
  const longest = Math.max(...plans.flatMap((plan) => [plan.measured_seconds, plan.expected_seconds]));
  const convicted = slowRanks(job);
  const bars = ({ rank, own }) =>
    h("plan-bars", { model: { plans: steps.map((step) => own.get(step)), longest, convicted: convicted.has(rank) } });
  const figure = (title, look, hint, show) => ({
    title,
    look: `figure ${look}`,
    hint,
    cell: ({ own }) => (own.has(latest) ? show(own.get(latest)) : "–"),
  });
  return [
    rankColumn(job),
    { title: `Computing time in the last ${count(steps.length, "step")}`, look: "bars", cell: bars },
    {
      title: "Pace",
      look: "figure",
      hint: "Its recent time for the work planned, beside the other ranks'",
      cell: (row) => h(convicted.has(row.rank) ? "b" : "span", pace(row.plan_ratio)),
    },
    figure("Planned", "wide", "By the trainer's cost model", (plan) => shortTime(plan.planned_seconds)),
    figure("Measured", "wide", "Without exchanges or waits", (plan) => shortTime(plan.measured_seconds)),
    figure("Tokens", "wide", null, (plan) => number(plan.tokens)),
    figure("Parallel size", "wide", "The most ranks that it shares a sample with", (plan) => plan.parallel_size),
    figure("Passes", "wide", "Over which it accumulates gradients", (plan) => plan.passes),
    figure("Recomputed", "wide", "Layers, at most", (plan) => `${plan.recomputed_layers} of ${plan.layers}`),
  ];
}

function slowRanks(job) {
  const slowdowns = job.diagnoses.filter((one) => isOpen(one) && isFault(one) && one.slowdown !== null);
  return new Set(slowdowns.flatMap((one) => one.culprits).map((named) => named.rank));
}

function pace(ratio) {
  if (ratio === null) return "–";
  const apart = Math.abs(ratio - 1);
  return apart < LEVEL ? "level" : `${percent(apart)} ${ratio > 1 ? "slower" : "faster"}`;
}

const legend = (job) =>
  h(
    "div.legend",
    h("span.key", h("i.swatch.more-2"), "within its plan, at the others' pace"),
    h("span.key", h("i.swatch.more-4"), "beyond it"),
    slowRanks(job).size > 0 && h("span.key", h("i.swatch.overrun"), "on a culprit"),
  );

/** An element of its own, since the page's security policy lets only a script set a height. */
class PlanBars extends HTMLElement {
  #model;

  get model() {
    return this.#model;
  }

  set model(model) {
    this.#model = model;
    this.classList.toggle("convicted", model.convicted);
    this.replaceChildren(...model.plans.map((plan) => (plan ? bar(plan, model.longest) : h("span"))));
  }
}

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

customElements.define("plan-bars", PlanBars);

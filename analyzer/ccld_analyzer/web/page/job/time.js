// The time report: where a job's time goes, and the suggested fixes.

import { defineChart, h } from "../core/dom.js";
import { facts, figure, name, note, table } from "../widgets/parts.js";
import { diagnosisLink } from "../core/routes.js";
import { prose } from "../widgets/verdicts.js";
import { count, duration, number, percent, shortTime } from "../core/words.js";

const PARTS = {
  computation: "Computation",
  waiting: "Waiting for late ranks",
  transfer: "Transfer",
  launch_overhead: "Launch overhead",
};
const SIZES = ["B", "KiB", "MiB", "GiB"];

const amount = (value) =>
  value.toLocaleString("en-US", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const known = (value, show) => (value === null ? "–" : show(value));

export function timeSection(report) {
  if (!report?.fixes || !(report.shares || report.fixes.length || report.lost_gpu_hours)) return null;
  return h(
    "section.time",
    h("div.heading", h("h2", "Where the time goes"), report.shares && h("span.quiet.help", span(report))),
    h(
      "div.panel.column",
      report.shares && [h("time-bar", { model: report.shares }), legend(report)],
      report.fixes.length > 0 && h("ol.fixes", report.fixes.map(fix)),
      totals(report),
      report.notes.map((line) => h("p.quiet.help", line)),
    ),
    report.bandwidths.length > 0 &&
      h(
        "details",
        h("summary", "Bandwidth by communicator and size"),
        table(columns(report), report.bandwidths, (row) => `${row.communicator} ${row.first_rank} ${row.operation}`),
        report.more_bandwidths > 0 && note(`${number(report.more_bandwidths)} more are left out.`),
      ),
  );
}

function span({ seconds, steps, step_seconds: step }) {
  return `The last ${duration(seconds)}${step ? `: ${count(steps, "step")} of ${shortTime(step)}` : ""}`;
}

function legend({ shares, step_parts: parts }) {
  const key = ([part, words]) => {
    const inStep = parts && h("span.quiet", shortTime(parts[part]));
    return h("span.key", h(`i.swatch.${part}`), words, h("b", percent(shares[part])), inStep);
  };
  return h("div.legend", Object.entries(PARTS).map(key));
}

function fix({ summary, gain, upper_bound: bound = true, proven, action, diagnosis }) {
  const doubt = proven ? "" : ", unless that time already overlaps computation";
  return h(
    "li",
    h("b", diagnosis ? h("a", { href: diagnosisLink(diagnosis) }, summary) : summary),
    `: saves ${bound ? "up to" : "about"} ${percent(gain)}${doubt}.`,
    h("p.quiet", prose(action)),
  );
}

function totals(report) {
  return facts([
    ["GPU-hours so far", amount(report.gpu_hours)],
    ["Lost to diagnosed faults", amount(report.lost_gpu_hours)],
    ["Spent waiting or communicating", report.shares && amount(report.not_computing_gpu_hours)],
    ["Communication that overlaps computation", report.hidden_share !== null && percent(report.hidden_share)],
  ]);
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), SIZES.length - 1);
  return `${amount(bytes / 1024 ** power)} ${SIZES[power]}`;
}

function columns({ step_seconds: step }) {
  const unit = step ? "step" : "second";
  const rate = (field) => (row) => known(row[field], (value) => amount(value / 1e9));
  return [
    { title: "Communicator", cell: (row) => name(row.communicator) },
    figure("Ranks", "wide", null, (row) => number(row.ranks)),
    figure("First", "wide", "The communicator's lowest rank", (row) => known(row.first_rank, String)),
    { title: "Operation", cell: (row) => row.operation },
    figure("Size", "", null, (row) => size(row.bytes)),
    figure(`Per ${unit}`, "wide", null, (row) => known(row[`per_${unit}`], amount)),
    figure("Time", "wide", "On the last rank to arrive", (row) => known(row.seconds, shortTime)),
    figure("Fixed", "wide", "Time that does not depend on size", (row) => known(row.fixed_seconds, shortTime)),
    figure("Algorithm GB/s", "wide", "Size divided by time", rate("algorithm_bytes_per_second")),
    figure("Bus GB/s", "", "As nccl-tests defines it", rate("bus_bytes_per_second")),
  ];
}

defineChart("time-bar", (shares) =>
  Object.entries(PARTS).map(([part, words]) => {
    const piece = h(`i.swatch.${part}`, { title: `${words}: ${percent(shares[part])}` });
    piece.style.width = `${100 * shares[part]}%`;
    return piece;
  }),
);

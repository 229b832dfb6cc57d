// The table of a job's ranks and their current state. Ranks that an open diagnosis names come first.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { figure, filter, name, note, pager, table } from "../widgets/parts.js";
import { amend } from "../core/routes.js";
import { isFault, isOpen, sides, severityOf } from "../widgets/verdicts.js";
import { duration, number, percent } from "../core/words.js";

const RANKS_A_PAGE = 32;
const PINNED = 8;
const STILL = ["waiting", "idle", "stopped"];
const STATES = ["running", ...STILL, "silent", "exited"];

const openFaults = (job) => job.diagnoses.filter((one) => isOpen(one) && isFault(one));

export async function loadRanks(path, job, { find = "", state, cursor, first }) {
  const ask = (where) => get(`${path}/ranks`, { attempt: job.attempt, ...where });
  const sought = find.trim();
  const where = { [/^\d+$/.test(sought) ? "rank" : "host"]: sought, state };
  const filtered = Boolean(sought || state);
  const pinned = filtered || cursor ? [] : openFaults(job).flatMap(sides);
  const roles = new Set(pinned.map((side) => side.role));
  const pages = await Promise.all([
    ...[...roles].sort().map((role) => ask({ role, limit: PINNED })),
    // This route's cursor is a rank's number, which lets the table start where the heat map does.
    ask({ ...where, limit: RANKS_A_PAGE, cursor: cursor ?? (filtered ? null : first) }),
  ]);
  const each = new Map(pages.flatMap((page) => page.ranks).map((rank) => [rank.rank, rank]));
  return { ranks: [...each.values()], next: pages.at(-1).next };
}

export function ranksSection({ ranks = [], next, missing }, job, options) {
  const columns = [rankColumn(job), ...COLUMNS].filter((column) => ranks.some((rank) => column.cell(rank) !== null));
  const state = h(
    "select",
    { "aria-label": "State", onchange: (event) => amend({ state: event.target.value, cursor: null }) },
    h("option", { value: "" }, "Any state"),
    STATES.map((one) => h("option", { selected: one === options.state }, one)),
  );
  return h(
    "section.ranks",
    h(
      "div.heading",
      h("h2", "Ranks"),
      h("div.controls", filter("find", options, "Rank, or exact host name"), state),
    ),
    ranks.length ? table(columns, ranks, (rank) => rank.rank) : note(missing ?? "No rank matches."),
    pager(options.cursor, next, ["First", "Next"]),
  );
}

/** Build the rank column. It ignores REST's `role`, which calls even a rank that writes a checkpoint a culprit. */
export function rankColumn(job) {
  const chips = new Map();
  for (const diagnosis of openFaults(job)) {
    for (const { role, named } of sides(diagnosis)) {
      const look = role === "culprit" ? severityOf(diagnosis) : "suspect";
      for (const { rank } of named) if (role === "culprit" || !chips.has(rank)) chips.set(rank, [look, role]);
    }
  }
  const chip = ([look, role]) => h(`span.chip.${look}`, role);
  return { title: "Rank", cell: ({ rank }) => [h("b", rank), " ", chips.has(rank) && chip(chips.get(rank))] };
}

const known = (value, show) => (value === null ? null : show(value));

const COLUMNS = [
  { title: "Host", cell: (rank) => known(rank.host, name) },
  { title: "State", cell: (rank) => h("span.key", h(`i.swatch.${rank.state}`), rank.state) },
  figure("GPU", "wide", null, (rank) => known(rank.gpu_index, (index) => h("span", { title: rank.gpu }, index))),
  figure("pid", "wide", null, (rank) => rank.pid),
  figure("Computing", "", "Share of recent time with no operation running", (one) => known(one.compute_ratio, percent)),
  figure("Quiet for", "wide", null, (rank) => (STILL.includes(rank.state) ? duration(rank.quiet_seconds) : null)),
  figure("Step time", "wide", null, (rank) => known(rank.step_seconds, (seconds) => `${seconds.toPrecision(3)} s`)),
  figure("Steps", "wide", null, (rank) => number(rank.steps)),
  figure("Operations", "wide", null, (rank) => number(rank.operations)),
  figure("Dropped", "wide", null, (rank) => (rank.dropped_records ? number(rank.dropped_records) : null)),
];

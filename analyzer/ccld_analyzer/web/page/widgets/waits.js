// Who waits for whom: the named ranks on top, and under them each level of ranks that waits for the one above.

import { h } from "../core/dom.js";
import { name, note, panel } from "./parts.js";
import { roleWord, tone, whereabouts } from "./verdicts.js";
import { capital, count, rankSet, ranks } from "../core/words.js";

export function waits(diagnosis, sides) {
  const all = merged(diagnosis.waits ?? []);
  if (!all.length && !diagnosis.waiting.length) return null;
  const depths = [...new Set(all.map((wait) => wait.depth))].filter((depth) => depth > 0).sort((a, b) => a - b);
  const at = (depth) => all.filter((wait) => wait.depth === depth).map(waiting);
  const levels = depths.length ? depths.map(at) : diagnosis.waiting.length ? [[blocked(diagnosis)]] : [];
  const top = sides.map((side) =>
    h(`div.node.${side.role}`, h("small", roleWord(side.role, side.named.length)), h("b", whereabouts(side))),
  );
  const cycle = at(0);
  return panel(
    "Who waits for whom",
    h(
      `div.waits.${tone(diagnosis)}`,
      top.length > 0 && h("div.level", top),
      cycle.length > 0 &&
        h(
          "div.cycle",
          h("small", diagnosis.cause === "deadlock" ? "↻ The waits form a cycle" : "Stuck inside an operation"),
          h("div.level", cycle),
        ),
      levels.map((nodes, place) => level(nodes, place + top.length + cycle.length > 0)),
    ),
    sides.some((side) => side.role === "culprit") &&
      diagnosis.waiting.length > 0 &&
      note(`This blocks ${count(diagnosis.waiting.length, "rank")}. A rank that only waits is not at fault.`),
  );
}

function level(nodes, below) {
  return h(`div.level${below ? ".below" : ""}${nodes.length > 1 ? ".several" : ""}`, nodes);
}

/** Merge waits between the same ranks, since a reader sees a send and its receive as one wait. */
function merged(all) {
  const alike = new Map();
  for (const wait of all) {
    const key = JSON.stringify([wait.depth, wait.ranks, wait.awaited]);
    const first = alike.get(key);
    alike.set(key, first ? { ...first, operations: first.operations + wait.operations } : wait);
  }
  return [...alike.values()];
}

function group(set) {
  return set.count > 2
    ? h("div", h("b", count(set.count, "rank")), " ", h("small", ranks(set, 3).replace("ranks ", "")))
    : h("b", capital(ranks(set)));
}

function waiting({ ranks: set, operation, operations, awaited }) {
  const others = operations > 1 && ` and ${count(operations - 1, "other operation")}`;
  return h(
    "div.node",
    group(set),
    awaited.count > 0 && h("span", `${set.count > 1 ? "wait" : "waits"} for ${ranks(awaited, 2)}`),
    h("small", operation === null ? "directly, or through others" : ["in ", name(operation), others]),
  );
}

function blocked({ waiting, communicator, slowdown }) {
  const how = slowdown === null ? "blocked" : "waiting in every step";
  return h(
    "div.node",
    group(rankSet(waiting)),
    h("span", how, slowdown !== null && communicator && [", in ", name(communicator)]),
  );
}

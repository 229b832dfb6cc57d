// The heat map with its controls and its legend.

import { h } from "../core/dom.js";
import { canZoom } from "./element.js";
import { STATES } from "./paint.js";
import { choice, note } from "../widgets/parts.js";
import { changed } from "../core/routes.js";
import { span } from "../core/words.js";

const SPANS = [
  [null, "4 minutes"],
  ["hour", "1 hour"],
];
const MEANINGS = {
  w: "waiting in an operation",
  i: "idle, in no operation",
  s: "stopped by a signal",
  q: "no telemetry",
  x: "exited",
  ".": "no data",
};

export function heatSection(heat, job, options, planned) {
  const zoomed = Boolean(options.first || options.last);
  const out = zoomed && h("a.button", { key: "out", href: range(null, null) }, "All ranks");
  const controls = h(
    "div.controls",
    zoomed && !heat.missing && panning(heat, job),
    out,
    choice("span", options, "Time", SPANS),
  );
  return h(
    "section.panel.heat",
    h(
      "div.heading",
      h("h2", zoomed && !heat.missing ? `Ranks ${span([heat.first, heat.last])} over time` : "Ranks over time"),
      (zoomed || !heat.missing) && controls,
    ),
    heat.missing ? note(heat.missing) : [h("heat-map", { model: heat }), legend(heat), help(heat, planned)],
  );
}

const range = (first, last) => changed({ first, last, cursor: null });

function panning({ first, last }, job) {
  const size = last - first + 1;
  const ranks = Math.max(job.world_size, job.ranks_seen);
  const to = (start, words) => h("a.button", { key: words, href: range(start, start + size - 1) }, words);
  return [
    first > 0 && to(Math.max(first - size, 0), "Lower"),
    last + 1 < ranks && to(Math.min(last + 1, ranks - size), "Higher"),
  ];
}

/** Build the legend, with only the states that appear on the map. */
function legend({ rows }) {
  const shades = ["less", "running", "more-1", "more-2", "more-3", "more-4"].map((shade) => h(`i.swatch.${shade}`));
  const present = Object.keys(MEANINGS).filter((letter) => rows.some((row) => row.states.includes(letter)));
  return h(
    "div.legend",
    h("span.key", "computing less", h("span.ramp", shades), "more than others"),
    present.map((letter) => h("span.key", { key: letter }, h(`i.swatch.${STATES[letter]}`), MEANINGS[letter])),
  );
}

function help(heat, planned) {
  return h(
    "p.quiet.help",
    heat.ranksARow > 1 && `A row is ${heat.ranksARow} ranks, and shows the one that stands out. `,
    canZoom(heat) && "Click to zoom in. ",
    `A different shade alone is not a fault: ${planned ? "plans" : "pipeline stages"} give ranks different work.`,
  );
}

// Draws the heat map. Running ranks get shades of one calm colour; only diagnoses add alarm colours.

import { plain } from "../core/dom.js";
import { CAPTION } from "./layout.js";
import { title } from "../widgets/verdicts.js";
import { clock, span } from "../core/words.js";

export const STATES = { r: "running", w: "waiting", i: "idle", s: "stopped", q: "silent", x: "exited", ".": "unheard" };

// The shade changes by a step for each of these differences from the usual share of computing. The first is above
// what healthy ranks differ by from moment to moment.
const STEPS = [0.04, 0.08, 0.14, 0.22];
const LASTING_MS = 4000;
const TICK_SECONDS = [10, 20, 30, 60, 120, 300, 600, 900, 1800];
const TICKS_APART = 96;
const RANKS_APART = 22;

export function paint(canvas, heat, layout) {
  const scale = devicePixelRatio;
  [canvas.width, canvas.height] = [Math.round(layout.width * scale), Math.round(layout.height * scale)];
  const style = getComputedStyle(canvas);
  const colours = new Map();
  const pen = canvas.getContext("2d");
  const brush = {
    pen,
    colour: (name) => colours.get(name) ?? colours.set(name, style.getPropertyValue(`--${name}`)).get(name),
    font: (weight, size) => (pen.font = `${weight} ${size}px ${style.fontFamily}`),
    // On whole device pixels, or seams would show between the cells.
    box: (x, y, right, bottom) => {
      const [a, b, c, d] = [x, y, right, bottom].map((edge) => Math.round(edge * scale) / scale);
      pen.fillRect(a, b, c - a, d - b);
    },
  };
  pen.scale(scale, scale);
  pen.textBaseline = "middle";
  for (const draw of [cells, grid, rankAxis, timeAxis, onsets, marks]) draw(brush, heat, layout);
}

function shade(heat, row, column) {
  const state = STATES[row.states[column]] ?? "unheard";
  if (state !== "running") return state;
  const at = (place) =>
    [row.highest[place], heat.usual[place]].every(Number.isFinite) ? row.highest[place] - heat.usual[place] : 0;
  // Take the median of three columns, so that one slow step leaves no speck. The newest uses the two before it.
  const middle = Math.min(column, heat.columns - 2);
  const near = [middle - 1, middle, middle + 1].map(at).sort((one, other) => one - other);
  const excess = heat.columnMs < LASTING_MS ? near[1] : at(column);
  const steps = STEPS.filter((step) => Math.abs(excess) >= step).length;
  if (excess > 0) return steps ? `more-${steps}` : state;
  return steps > 1 ? "less" : state;
}

function cells({ pen, colour, box }, heat, { bands, x }) {
  const hatching = hatch(pen, colour);
  for (const { row, top, height } of bands) {
    for (let column = 0; column < heat.columns; column++) {
      const name = shade(heat, row, column);
      pen.fillStyle = name === "silent" ? hatching : colour(name);
      box(x(column), top, x(column + 1), top + height);
    }
  }
}

/** Draw a faint grid, so that a healthy job is not one block. Thin rows get a line every eight ranks: often a host. */
function grid({ pen, colour, box }, heat, { bands, x, top, bottom, columnWidth }) {
  pen.fillStyle = colour("panel");
  pen.globalAlpha = 0.5;
  for (const band of bands) {
    const eighth = (band.row.first - heat.first) % (8 * heat.ranksARow) === 0;
    if (eighth || band.height >= 10) box(x(0), band.top, x(heat.columns), band.top + 1);
  }
  pen.globalAlpha = 0.2;
  if (columnWidth >= 6)
    for (let column = 1; column < heat.columns; column++) box(x(column), top, x(column) + 1, bottom);
  pen.globalAlpha = 1;
}

function hatch(pen, colour) {
  const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 }).getContext("2d");
  tile.fillStyle = colour("silent");
  for (let place = 0; place < 12; place++) tile.fillRect((place + (place > 5)) % 6, 5 - (place % 6), 1, 1);
  return pen.createPattern(tile.canvas, "repeat");
}

function rankAxis({ pen, colour, font }, heat, { bands, left }) {
  const { height } = bands.find((band) => !band.row.marks) ?? bands[0];
  const every = heat.ranksARow * 2 ** Math.max(0, Math.ceil(Math.log2(RANKS_APART / height)));
  pen.textAlign = "right";
  for (const { row, top, height } of bands) {
    if (!row.marks && (row.first - heat.first) % every) continue;
    font(row.marks ? 700 : 400, 11);
    pen.fillStyle = colour(row.marks ? "ink" : "quiet");
    pen.fillText(row.first, left - 7, top + height / 2 + 0.5, left - 8);
  }
}

function timeAxis({ pen, colour, font, box }, heat, { x, columnWidth, bottom, right }) {
  const apart = (seconds) => ((seconds * 1000) / heat.columnMs) * columnWidth >= TICKS_APART;
  const stepMs = (TICK_SECONDS.find(apart) ?? TICK_SECONDS.at(-1)) * 1000;
  font(400, 11);
  pen.textAlign = "center";
  pen.fillStyle = colour("quiet");
  for (
    let ms = Math.ceil(heat.start / stepMs) * stepMs;
    ms <= heat.start + heat.columns * heat.columnMs;
    ms += stepMs
  ) {
    const at = x((ms - heat.start) / heat.columnMs);
    const text = stepMs < 60_000 ? clock(ms) : clock(ms).slice(0, -3);
    box(at - 0.5, bottom, at + 0.5, bottom + 4);
    if (at + pen.measureText(text).width / 2 <= right) pen.fillText(text, at, bottom + 14);
  }
}

/** Mark when each fault began. The most urgent gets its label first, and the others if there is room. */
function onsets({ pen, colour, font, box }, heat, { x, top, bottom, right }) {
  const taken = [];
  font(600, 11);
  pen.textAlign = "left";
  for (const { diagnosis, from } of heat.events.filter((event) => event.from >= 0)) {
    const at = x(from);
    const text = plain(`${title(diagnosis)} from ${clock(Date.parse(diagnosis.started_at))}`);
    const width = pen.measureText(text).width + 6;
    const begin = at + width > right ? Math.max(at - width, 0) : at + 6;
    pen.fillStyle = colour(diagnosis.severity === "info" ? "quiet" : "ink");
    for (let y = top - 17; y < bottom; y += 6) box(at - 0.5, y, at + 0.5, Math.min(y + 4, bottom));
    if (taken.some(([one, other]) => begin < other && one < begin + width)) continue;
    taken.push([begin, begin + width]);
    pen.fillText(text, begin, top - 10);
  }
}

function marks(brush, heat, layout) {
  const { pen, colour, box } = brush;
  const labelled = new Set(heat.rows.flatMap((row) => row.marks ?? []));
  const unlabelled = heat.marks.filter((mark) => !labelled.has(mark));
  for (const band of layout.bands) {
    const { row, top, height } = band;
    if (row.marks) {
      row.marks.toReversed().forEach((mark) => frame(brush, mark, band, layout));
      caption(brush, band, layout);
      continue;
    }
    const mark = unlabelled.find((one) => one.first <= row.last && row.first <= one.last);
    if (!mark) continue;
    pen.fillStyle = colour(mark.role === "culprit" ? mark.tone : "past");
    box(layout.left - 5, top, layout.left - 1, top + height);
  }
}

function frame({ pen, colour }, { last, from, to, role, tone }, band, { x, bands }) {
  const lowest = band.row.last >= last ? band : bands.findLast(({ row }) => row.first <= last);
  const [top, height] = [band.top, lowest.top + lowest.height - band.top];
  pen.strokeStyle = colour(tone);
  pen.lineWidth = role === "concerned" || tone === "past" ? 1.5 : 3;
  pen.setLineDash(role === "suspect" ? [6, 4] : []);
  pen.strokeRect(Math.min(x(from), x(to) - 4), top - 0.5, Math.max(x(to) - x(from), 4), height + 1);
  pen.setLineDash([]);
}

function caption({ pen, colour, font }, { row, top }, { x, left, right }) {
  const [{ first, last, host, word, what, role, tone, to }] = row.marks;
  const who = `${first === last ? "rank" : "ranks"} ${span([first, last])}`;
  const where = host ? ` on ${host}` : "";
  font(600, 12);
  const fits = (text) => pen.measureText(text).width + 16 <= right - left;
  const named = word ? `${word}: ${who}` : `R${who.slice(1)}`;
  const text = plain([`${named}${where} · ${what}`, named + where].find(fits) ?? named);
  const width = Math.min(pen.measureText(text).width + 16, right - left);
  const begin = Math.max(left, x(to) + 1.5 - width);
  const loud = role === "culprit" && tone !== "past";
  pen.fillStyle = colour(loud ? tone : "panel");
  pen.beginPath();
  pen.roundRect(begin, top - CAPTION + 5, width, CAPTION - (loud ? 5 : 8), [4, 4, 0, 0]);
  pen.fill();
  pen.fillStyle = colour(loud ? `on-${tone}` : "ink");
  pen.textAlign = "left";
  pen.fillText(text, begin + 8, top - CAPTION / 2 + 2, width - 16);
}

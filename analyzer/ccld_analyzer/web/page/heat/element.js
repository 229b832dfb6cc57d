// The heat map's element: it redraws itself, describes the cell selected by pointer or arrow keys, and zooms.

import { h, patch } from "../core/dom.js";
import { MAX_ROWS } from "./data.js";
import { cellAt, layOut } from "./layout.js";
import { STATES, paint } from "./paint.js";
import { name } from "../widgets/parts.js";
import { changed } from "../core/routes.js";
import { capital, clock, number, percent, span } from "../core/words.js";

const CLOSEST_ZOOM = 32; // ranks
const MOVES = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [-16, 0],
  PageDown: [16, 0],
};
const DARK = matchMedia("(prefers-color-scheme: dark)");
const within = (value, least, most) => Math.max(least, Math.min(value, most));

export const canZoom = (heat) => heat.last - heat.first >= CLOSEST_ZOOM;

class HeatMap extends HTMLElement {
  #heat;
  #layout;
  #cell = null;
  #canvas = h("canvas", { tabindex: 0, role: "application" });
  #cursor = h("div.cursor");
  #tip = h("div.tip", { role: "status" });
  #sizes = new ResizeObserver(() => this.#layout?.width !== this.clientWidth && requestAnimationFrame(this.#draw));

  get model() {
    return this.#heat;
  }

  set model(heat) {
    if (heat.first !== this.#heat?.first || heat.last !== this.#heat?.last) this.#cell = null;
    this.#heat = heat;
    this.#draw();
  }

  connectedCallback() {
    const canvas = this.#canvas;
    const under = (event) => cellAt(this.#layout, this.#heat, event.offsetX, event.offsetY);
    canvas.onpointermove = (event) => this.#point(under(event));
    canvas.onpointerleave = canvas.onblur = () => this.#point(null);
    canvas.onclick = (event) => (this.#point(under(event)), this.#zoom());
    canvas.onkeydown = (event) => this.#press(event);
    this.replaceChildren(canvas, this.#cursor, this.#tip);
    this.#sizes.observe(this);
    DARK.addEventListener("change", this.#draw);
    this.#draw();
  }

  disconnectedCallback() {
    this.#sizes.disconnect();
    DARK.removeEventListener("change", this.#draw);
  }

  #draw = () => {
    if (!this.isConnected) return;
    const heat = this.#heat;
    this.#layout = layOut(heat, this.clientWidth);
    this.#canvas.style.height = `${this.#layout.height}px`;
    this.#canvas.style.cursor = canZoom(heat) ? "zoom-in" : "crosshair";
    const named = heat.rows
      .flatMap((row) => row.marks ?? [])
      .map((mark) => `${mark.word} ${span([mark.first, mark.last])}: ${mark.what}.`);
    const keys = "The arrow keys select a cell, Enter zooms in and Escape zooms out.";
    this.#canvas.setAttribute(
      "aria-label",
      [`Heat map of ranks ${span([heat.first, heat.last])}.`, ...named, keys].join(" "),
    );
    paint(this.#canvas, heat, this.#layout);
    this.#point(this.#cell);
  };

  #press(event) {
    const { rows, columns } = this.#heat;
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") return this.#zoom();
    if (event.key === "Escape") return void (location.hash = changed({ first: null, last: null, cursor: null }));
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    const [down, on] = MOVES[event.key];
    const marked = rows.findIndex((row) => row.marks);
    const first = { band: Math.max(marked, 0), column: columns - 1 };
    this.#point(this.#cell ? { band: this.#cell.band + down, column: this.#cell.column + on } : first);
    this.#cursor.scrollIntoView({ block: "nearest" });
  }

  #zoom() {
    const heat = this.#heat;
    if (!this.#cell || !canZoom(heat)) return;
    const size = heat.ranksARow > 2 ? Math.max(MAX_ROWS, 4 * heat.ranksARow) : CLOSEST_ZOOM;
    // Centre on the row, but start at a round number, so that hosts stay whole.
    const around = Math.round((heat.rows[this.#cell.band].first - size / 2) / (size / 4)) * (size / 4);
    const first = within(around, heat.first, heat.last + 1 - size);
    location.hash = changed({ first, last: first + size - 1, cursor: null });
  }

  #point(cell) {
    const { bands, x, width } = this.#layout;
    this.#cell = cell && {
      band: within(cell.band, 0, bands.length - 1),
      column: within(cell.column, 0, this.#heat.columns - 1),
    };
    this.classList.toggle("pointed", Boolean(cell));
    if (!cell) return;
    const { column, band } = this.#cell;
    const { row, top, height } = bands[band];
    patch(this.#tip, details(this.#heat, row, column));
    const place = (element, edges) => Object.entries(edges).forEach(([edge, at]) => (element.style[edge] = `${at}px`));
    place(this.#cursor, { left: x(column), top, width: x(column + 1) - x(column), height });
    place(this.#tip, { left: within(x(column) - 40, 0, width - this.#tip.offsetWidth), top: top + height + 14 });
  }
}

function details(heat, row, column) {
  const several = row.first < row.last;
  const state = STATES[row.states[column]] ?? "unheard";
  const [lowest, highest, median] = [row.lowest[column], row.highest[column], heat.median[column]];
  const share = lowest === highest ? percent(highest) : `${percent(lowest)} to ${percent(highest)}`;
  const stateWords =
    several && state !== "running" ? `at least one of ${number(row.last - row.first + 1)} ${state}` : state;
  return [
    h("b", `${several ? "Ranks" : "Rank"} ${span([row.first, row.last])}`, row.host && [" on ", name(row.host)]),
    h("div", `${clock(heat.start + column * heat.columnMs)} · ${capital(stateWords)}`),
    Number.isFinite(highest) && h("div", `Computing ${share} of the time`),
    Number.isFinite(highest) && median !== null && h("div.quiet", `The job's median: ${percent(median)}`),
  ];
}

customElements.define("heat-map", HeatMap);

// Panels, tables, filters and other elements that several views share.

import { h } from "../core/dom.js";
import { amend, changed, hostLink } from "../core/routes.js";

export const section = (title, ...content) => h("section", { key: title }, h("h2", title), content);
export const panel = (title, ...content) => h("section.panel", { key: title }, h("h2", title), content);
export const note = (...content) => h("p.quiet", content);

/** Isolate a name's text direction, so that Arabic or Hebrew does not reorder the line around it. */
export const name = (text) => h("bdi", text);
export const host = (text) => (text ? h("a.host", { href: hostLink(text) }, name(text)) : "an unknown host");

export function bulletPanel(title, lines) {
  const items = lines.map((line) => h("li", line));
  return panel(title, h("ul.evidence", items));
}

/** Define a right-aligned table column. */
export const figure = (title, look, hint, cell) => ({ title, look: `figure ${look}`, hint, cell });

export const trail = (...steps) => h("nav.trail", { "aria-label": "Path" }, h("a", { href: "#/" }, "Jobs"), steps);

/** List [term, value] pairs, leaving out those without a value. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => (value ?? false) !== false);
  return h(
    "dl.facts",
    known.map(([term, value]) => h("div", { key: term }, h("dt", term), h("dd", value))),
  );
}

/** Build a table. A column has a `title`, a `cell` function and a `look` ("figure": align right; "wide": no phones). */
export function table(columns, items, key) {
  const head = columns.map(({ title, look, hint }) => h("th", { class: look, title: hint }, title));
  const cells = (item) => columns.map(({ look, cell }) => h("td", { class: look }, cell(item)));
  const rows = items.map((item) => h("tr", { key: key(item) }, cells(item)));
  return h("div.sheet", h("table", h("thead", h("tr", head)), h("tbody", rows)));
}

export function pager(cursor, next, [back, on]) {
  return h(
    "div.controls.pager",
    cursor && h("a.button", { key: "back", href: changed({ cursor: null }) }, back),
    next && h("a.button", { key: "on", href: changed({ cursor: next }) }, on),
  );
}

/** Build a search box that sets one option of the address as the user types. */
export function filter(option, options, label, attributes = {}) {
  return h("input", {
    key: option,
    type: "search",
    value: options[option] ?? "",
    placeholder: label,
    "aria-label": label,
    maxlength: 200,
    autocapitalize: "off",
    oninput: (event) => amend({ [option]: event.target.value, cursor: null }),
    ...attributes,
  });
}

/** Build links that set one option, from [value, label] pairs. The first is the default. */
export function choice(option, options, label, values, also = {}) {
  const chosen = options[option] ?? values[0][0];
  const one = ([value, words]) =>
    h("a", { href: changed({ [option]: value, ...also }), "aria-current": value === chosen && "true" }, words);
  return h("nav.choice", { "aria-label": label }, values.map(one));
}

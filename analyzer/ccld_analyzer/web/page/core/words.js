// Formats numbers, times and ranks for people.

import { now } from "./api.js";
import { h } from "./dom.js";

const SPANS_SHOWN = 6;
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

export const number = (value) => value.toLocaleString("en-US");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const spoken = (code) => code.replaceAll("_", " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const clock = (ms) => CLOCK.format(ms);

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 100) return `${whole} s`;
  if (whole < 100 * 60) return `${Math.round(whole / 60)} min`;
  if (whole < 48 * 3600) return `${Math.round(whole / 3600)} h`;
  return `${Math.round(whole / 86400)} days`;
}

export function shortTime(seconds) {
  const [unit, scale] = seconds >= 0.9995 ? ["s", 1] : seconds >= 0.0009995 ? ["ms", 1e3] : ["µs", 1e6];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

export const between = (from, to) => duration(((to ? Date.parse(to) : now()) - Date.parse(from)) / 1000);

/** Show a time in the reader's time zone, with UTC on hover. */
export function time(iso) {
  if (!iso) return "–";
  const ms = Date.parse(iso);
  const day = DAY.format(ms) === DAY.format(now()) ? "" : `${DAY.format(ms)} `;
  return h("time", { datetime: iso, title: iso }, day + clock(ms));
}

export const ago = (iso) => h("time", { datetime: iso, title: iso }, `${between(iso)} ago`);

/** Convert rank numbers to REST's RankSet: their count, and inclusive spans. */
export function rankSet(numbers) {
  const spans = [];
  const known = numbers.filter((rank) => rank !== null).sort((one, other) => one - other);
  for (const rank of known) {
    if (spans.at(-1)?.[1] === rank - 1) spans.at(-1)[1] = rank;
    else spans.push([rank, rank]);
  }
  return { count: known.length, spans };
}

export const span = ([first, last]) => (first === last ? `${first}` : `${first}–${last}`);

/** Format a RankSet, such as "rank 3" or "ranks 0–2, 4 and 12 more". */
export function ranks({ count, spans }, max = SPANS_SHOWN) {
  const shown = spans.slice(0, spans.length === max + 1 ? max + 1 : max);
  const left = count - shown.reduce((sum, [first, last]) => sum + last - first + 1, 0);
  return `${count === 1 ? "rank" : "ranks"} ${shown.map(span).join(", ")}${left ? ` and ${number(left)} more` : ""}`;
}

/** Join the parts that are not empty, with `mark` between them. */
export const joined = (parts, mark = " · ") => parts.filter(Boolean).map((part, place) => [place ? mark : null, part]);

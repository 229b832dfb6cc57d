// Loads the heat map's data: the timeline's rows, plus a separate row for the ranks that each diagnosis names.

import { get } from "../core/api.js";
import { byUrgency, roleWord, severityOf, sides, title } from "../widgets/verdicts.js";
import { span } from "../core/words.js";

export const MAX_ROWS = 128;
// Each labelled row costs a request. Further named ranks get a mark beside their row.
const MAX_LABELS = 6;

export async function loadHeat(path, job, options) {
  const ask = (range) => get(`${path}/timeline`, { attempt: job.attempt, span: options.span, ...range });
  const timeline = await ask({ first: options.first, last: options.last, rows: MAX_ROWS });
  if (!timeline.rows.length) return { missing: "This job has no such ranks." };
  const [first, last] = [timeline.rows[0].first, timeline.rows.at(-1).last];
  const start = Date.parse(timeline.start);
  const column = (iso) => (Date.parse(iso) - start) / 1000 / timeline.column_seconds;
  const events = byUrgency(job.diagnoses)
    .map((diagnosis) => ({
      diagnosis,
      from: column(diagnosis.started_at),
      to: diagnosis.resolution === "recovered" ? column(diagnosis.resolved_at) : timeline.columns,
    }))
    .filter((event) => event.to > 0);
  const marks = events.flatMap(marksOf).filter((mark) => mark.last >= first && mark.first <= last);
  const key = (mark) => span([mark.first, mark.last]);
  const keys = [...new Set(marks.map(key))].slice(0, MAX_LABELS);
  const labelled = keys.map((one) => marks.filter((mark) => key(mark) === one));
  const ranksARow = timeline.rows[0].last - first + 1;
  const rows = ranksARow === 1 ? markedRows(labelled, timeline) : await withOwnRows(labelled, timeline, ask);
  return {
    start,
    columnMs: timeline.column_seconds * 1000,
    columns: timeline.columns,
    median: timeline.median,
    usual: usualRatios(timeline),
    first,
    last,
    ranksARow,
    rows,
    events,
    marks,
  };
}

function marksOf({ diagnosis, from, to }) {
  // A fault that ended the job keeps its colour, though its diagnosis is resolved.
  const tone = diagnosis.resolution === "recovered" ? "past" : severityOf(diagnosis);
  const what = title(diagnosis) + (tone === "past" ? ", recovered" : "");
  return sides(diagnosis).flatMap(({ role, named, set }) =>
    set.spans.map(([first, last]) => {
      const blameless = role === "concerned" || (role === "culprit" && tone === "past");
      const word = blameless ? "" : roleWord(role, last - first + 1);
      const hosts = new Set(named.filter(({ rank }) => first <= rank && rank <= last).map((one) => one.host));
      return { first, last, host: hosts.size === 1 ? [...hosts][0] : null, from, to, role, tone, word, what };
    }),
  );
}

/** Put each mark on the row of its first rank. This is for maps where every rank has its own row. */
function markedRows(labelled, { rows }) {
  return rows.map((row) => {
    const marks = labelled.flat().filter((mark) => Math.max(mark.first, rows[0].first) === row.first);
    return marks.length ? { ...row, marks } : row;
  });
}

async function withOwnRows(labelled, timeline, ask) {
  const own = await Promise.all(labelled.map((marks) => ownRow(marks, timeline, ask)));
  const replaced = (row) => own.some((one) => one.first <= row.first && row.last <= one.last);
  const rows = [...timeline.rows.filter((row) => !replaced(row)), ...own];
  return rows.sort((one, other) => one.first - other.first || other.last - one.last);
}

async function ownRow(marks, timeline, ask) {
  const { first, last } = marks[0];
  const { start, rows } = await ask({ first, last, rows: 1 });
  if (!rows.length) return { first, last, host: null, highest: [], lowest: [], states: "", marks };
  // The timeline may have moved on by a column between the two requests.
  const moved = Math.round((Date.parse(start) - Date.parse(timeline.start)) / 1000 / timeline.column_seconds);
  const [row, gap] = [rows[0], Array(Math.max(moved, 0)).fill(null)];
  const states = ".".repeat(gap.length) + row.states;
  return { ...row, highest: [...gap, ...row.highest], lowest: [...gap, ...row.lowest], states, marks };
}

/** Return each column's baseline. Shared rows use the median of their maxima, which exceed the job's by chance. */
function usualRatios({ rows, median }) {
  if (rows[0].first === rows[0].last) return median;
  return median.map((_, column) => {
    const ratios = rows.map((row) => row.highest[column]).filter((ratio) => ratio !== null);
    return ratios.sort((one, other) => one - other)[(ratios.length - 1) >> 1] ?? null;
  });
}

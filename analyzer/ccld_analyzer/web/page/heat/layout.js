// Where each row and column of the heat map lies, in CSS pixels.

const LEFT = 46;
const TOP = 22; // room for the labels that mark when faults began
const BOTTOM = 22;
const USUAL_HEIGHT = 384;
const TALLEST_ROW = 26;
const NAMED_ROW = 16;
export const CAPTION = 26;
const UNDER_NAMED = 6;
// This keeps the few columns of a new job narrow.
const MIN_COLUMNS = 30;

export function layOut(heat, width) {
  const rowHeight = Math.max(2, Math.min(TALLEST_ROW, Math.round(USUAL_HEIGHT / heat.rows.length)));
  let y = TOP;
  const bands = heat.rows.map((row) => {
    const top = row.marks ? y + CAPTION : y;
    const alone = row.marks?.[0].last === row.last; // or the rows below share its mark
    const height = alone ? Math.max(NAMED_ROW, rowHeight) : rowHeight;
    y = top + height + (alone ? UNDER_NAMED : 0);
    return { row, top, height };
  });
  const slots = Math.max(heat.columns, MIN_COLUMNS);
  const right = width - 2;
  const columnWidth = (right - LEFT) / slots;
  return {
    bands,
    columnWidth,
    left: LEFT,
    right,
    top: TOP,
    bottom: y,
    width,
    height: y + BOTTOM,
    x: (column) => LEFT + Math.min(Math.max(column, 0), slots) * columnWidth,
  };
}

/** Return the cell at a point, or null. A row's caption counts as part of the row. */
export function cellAt(layout, heat, x, y) {
  const column = Math.floor((x - layout.left) / layout.columnWidth);
  const band = layout.bands.findIndex(({ top, height }) => y < top + height);
  return y < layout.top || band < 0 || column < 0 || column >= heat.columns ? null : { band, column };
}

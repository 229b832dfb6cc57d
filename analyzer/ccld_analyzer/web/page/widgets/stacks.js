// Where ranks are, and their stacks. The user's own frames stand out, and long runs of library frames are folded.

import { h } from "../core/dom.js";
import { note, panel } from "./parts.js";
import { capital, count, rankSet, ranks } from "../core/words.js";

const STACKS_SHOWN = 8;
const SHORTEST_FOLD = 3;
const FRAME = /^(.*?) \((.*)\)$/;
const THREAD = /^(Thread|Waits for) .*:$/;
// The second pattern is for ccld's hook, which may be mounted anywhere.
const LIBRARY = [/\/lib(64)?\/python3|-packages\/|<frozen |^\.\.\. /, /\/(_kernels|_\w*waits|_devices|_install|_ops)\.py:/];

const isOwn = (frame) => !LIBRARY.some((pattern) => pattern.test(frame));

// A diagnosis from an older analyzer has no `where`.
export function where({ where: places = [] }) {
  const place = (one) => h("div.stack", note(capital(ranks(rankSet(one.ranks)))), h("div.frames", marked(one.frame, true)));
  return places.length > 0 && panel("Where in the code", places.map(place));
}

export function stacks(sides) {
  const alike = new Map();
  for (const { rank, stack } of sides.flatMap((side) => side.named).filter((one) => one.stack?.length)) {
    const key = stack.join("\n");
    if (!alike.has(key)) alike.set(key, { stack, numbers: [] });
    alike.get(key).numbers.push(rank);
  }
  if (!alike.size) return null;
  return panel(
    alike.size > 1 ? "Stacks" : "Stack",
    [...alike.values()].slice(0, STACKS_SHOWN).map(oneStack),
    alike.size > STACKS_SHOWN && note(`And ${alike.size - STACKS_SHOWN} more, which the REST API has.`),
  );
}

function oneStack({ stack, numbers }) {
  const threads = [{ frames: [] }];
  for (const line of stack) {
    if (THREAD.test(line)) threads.push({ name: line.slice(0, -1), frames: [] });
    else threads.at(-1).frames.push(line);
  }
  const [main, ...others] = threads;
  const whose = rankSet(numbers);
  return h(
    "div.stack",
    { key: numbers[0] },
    note(whose.count ? `${capital(ranks(whose))}, innermost call first` : "Innermost call first"),
    frames(main.frames),
    others.map((thread) =>
      h(
        "details.thread",
        { open: !main.frames.length || thread.name.startsWith("Waits for") },
        h("summary", thread.name),
        frames(thread.frames),
      ),
    ),
  );
}

function frames(lines) {
  const runs = [];
  lines.forEach((line, place) => {
    const foldable = place > 0 && !isOwn(line);
    if (foldable && runs.at(-1).foldable) runs.at(-1).lines.push(line);
    else runs.push({ foldable, lines: [line] });
  });
  const fold = (run) => h("details", h("summary", count(run.length, "library frame")), run.map(frame));
  return (
    lines.length > 0 &&
    h(
      "div.frames",
      runs.map((run) => (run.lines.length < SHORTEST_FOLD ? run.lines.map(frame) : fold(run.lines))),
    )
  );
}

const frame = (line) => marked(line, isOwn(line));

function marked(line, own) {
  const [, called, place] = FRAME.exec(line) ?? [line, line, ""];
  return h(own ? "div.frame.own" : "div.frame", h("b", called), " ", h("span", place));
}

// Shows whether the data on the screen is current: in the header, in the tab's title, and in a banner.

import { h, patch, plain } from "./dom.js";
import { clock, duration } from "./words.js";

const PULSES = { live: "Live", paused: "Paused", locked: "Signed out" };
const OUTAGES = {
  gone: "The analyzer does not answer.",
  failing: "The analyzer cannot return current data.",
  stuck: "The analyzer has stopped reviewing jobs, so this data is out of date.",
};
const EMBEDDED = "An analyzer started by ccld run or ccld demo stops when its job ends.";
const ZONE = new Intl.DateTimeFormat("en", { timeZoneName: "short" }).formatToParts().at(-1).value;

/** `asOf` is when the data arrived, by the analyzer's clock (`there`) and by this machine's (`here`). */
export function showFreshness(state, { title = "", asOf }, detail) {
  const pulse = PULSES[state] ?? "Not live";
  const when = asOf && `${clock(asOf.there)} ${ZONE}`;
  document.body.dataset.freshness = state;
  document.title = plain(`${state === "live" || state === "locked" ? "" : `[${pulse}] `}${title} · ccld`);
  patch(document.querySelector("#pulse"), [h("b", pulse), when && h("span", when)]);
  if (state === "paused") return;
  // A screen reader would read the banner out again each time that its age changes.
  const age = asOf && h("span", { "aria-hidden": "true" }, `, ${duration((Date.now() - asOf.here) / 1000)} ago`);
  const from = asOf && state !== "stuck" && [` What you see is from ${when}`, age, "."];
  const advice = detail || (state === "gone" && EMBEDDED);
  patch(document.querySelector("#outage"), [state in OUTAGES && h("p", h("b", OUTAGES[state]), from, " ", advice)]);
}

// Shows the view that the address names, and keeps it up to date.

import { Failure, get, now } from "./core/api.js";
import * as diagnosisView from "./views/diagnosis.js";
import { h, patch } from "./core/dom.js";
import { showFreshness } from "./core/freshness.js";
import * as hostsView from "./views/hosts.js";
import * as jobView from "./views/job.js";
import * as jobsView from "./views/jobs.js";
import { currentRoute, query } from "./core/routes.js";
import { takeTokenFromAddress, tokenForm } from "./core/token.js";

// The analyzer updates its rank data this often.
const REFRESH_MS = 2000;
// A slow analyzer is polled less often: the delay grows by this many times the last response time.
const BACKOFF = 3;
const MAX_DELAY_MS = 10_000;
const TYPING_MS = 250;
const MAX_REMEMBERED = 100;

const main = document.querySelector("main");
// The last answers, by address. An analyzer may stop with its job, just when somebody wants to read the stack.
const remembered = new Map();
let timer;
let round = 0;
let shown = {}; // which job, diagnosis or list is on the screen, its title, and when the analyzer gave it

function viewOf({ view, name }) {
  if (view === "jobs") return name ? jobView : jobsView;
  if (view === "diagnoses" && name) return diagnosisView;
  if (view === "hosts") return hostsView;
  throw new Failure(404, "The page has no such address.");
}

/** Identify what a view is about. While that stays the same, as when filtering, focus and scrolling are kept. */
const subjectOf = ({ view, name = "", options }) => JSON.stringify([view, name, options?.attempt]);

/** Return the cache key of an address. A saved answer is valid only for the same address, with every option. */
function questionOf({ view, name = "", options = {} }) {
  return JSON.stringify([view, name, query(Object.fromEntries(Object.entries(options).sort()))]);
}

async function refresh() {
  takeTokenFromAddress();
  const [mine, route, began] = [cancel(), currentRoute(), performance.now()];
  const [loaded, health] = await Promise.allSettled([load(route), get("healthz")]);
  if (mine !== round) return;
  if (loaded.reason?.status === 401) return askForToken();
  const delayMs = Math.min(REFRESH_MS + BACKOFF * (performance.now() - began), MAX_DELAY_MS);
  if (!document.hidden) timer = setTimeout(refresh, delayMs);
  markSection(route);
  try {
    if (loaded.reason) throw loaded.reason;
    showView(route, loaded.value);
    if (health.reason?.status === 503) showFreshness("stuck", shown, health.reason.message);
    else showFreshness(document.hidden ? "paused" : "live", shown);
  } catch (error) {
    showFailure(route, error);
  }
}

/** Stop the refresh timer, and ignore the answers to all earlier requests. */
function cancel() {
  clearTimeout(timer);
  markOutdated();
  return ++round;
}

/** Mark the screen as outdated while a new address loads. The style sheet then hides the old drain commands. */
function markOutdated() {
  main.classList.toggle("outdated", shown.question !== questionOf(currentRoute()));
}

async function load(route) {
  const view = viewOf(route);
  const data = await view.load(route);
  const asOf = { there: now(), here: Date.now() };
  const diagnoses = (view.diagnoses?.(data) ?? []).map((one) => [{ view: "diagnoses", name: one.id }, one]);
  for (const [where, what] of [...diagnoses.reverse(), [route, data]]) {
    remembered.delete(questionOf(where));
    remembered.set(questionOf(where), { data: what, asOf });
  }
  for (const question of [...remembered.keys()].slice(0, -MAX_REMEMBERED)) remembered.delete(question);
  return { data, asOf };
}

/** Show the sign-in form, and stop polling until a token is given, because the analyzer logs each refusal. */
function askForToken() {
  show({ subject: "token", title: "Sign in" }, [tokenForm(refresh)]);
  main.querySelector("input").focus();
  showFreshness("locked", shown);
}

function showView(route, { data, asOf }) {
  const view = viewOf(route);
  const what = { subject: subjectOf(route), question: questionOf(route), title: view.title(data, route), asOf };
  show(what, view.render(data, route));
}

function showFailure(route, error) {
  if (error.status >= 400 && error.status < 500) {
    const title = error.status === 404 ? "Not found" : "The analyzer refused the request";
    const why = error.message || `The HTTP status was ${error.status}.`;
    show({ subject: "refusal", title }, [h("section.panel", h("h1", title), h("p", why), allJobs())]);
    return showFreshness("live", shown);
  }
  const ours = !(error instanceof Failure);
  const earlier = !ours && remembered.get(questionOf(route));
  if (earlier) showView(route, earlier);
  else if (shown.question !== questionOf(route)) showNoAnswer();
  if (!ours) return showFreshness(error.status ? "failing" : "gone", shown, error.message);
  showFreshness("failing", shown, `The page could not read the analyzer's answer (${error}). Try reloading.`);
  reportError(error);
}

function showNoAnswer() {
  const [title, why] = ["No answer", "The page has no earlier answer for this address."];
  show({ subject: "nothing", title }, [h("section.panel", h("h1", title), h("p", why), allJobs())]);
}

const allJobs = () => h("a", { href: "#/" }, "All jobs");

function show(what, content) {
  const moved = shown.subject !== undefined && what.subject !== shown.subject;
  if (moved) main.replaceChildren();
  patch(main, content);
  if (moved) {
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
  }
  shown = what;
  markOutdated();
}

function markSection({ view }) {
  for (const link of document.querySelectorAll("[data-section]")) {
    link.setAttribute("aria-current", (link.dataset.section === "hosts") === (view === "hosts"));
  }
}

addEventListener("hashchange", refresh);
addEventListener("amended", () => {
  cancel();
  timer = setTimeout(refresh, TYPING_MS);
});
document.addEventListener("visibilitychange", () => {
  if (shown.subject === "token") return;
  if (!document.hidden) return refresh();
  cancel();
  showFreshness("paused", shown);
});
refresh();

// The REST client. URLs are relative, so that a proxy may serve the page under a prefix.

import { storedToken } from "./token.js";
import { query } from "./routes.js";

const TIMEOUT_MS = 10_000;
const MAX_PAGES = 5;

/** A failed request. `status` is 0 if the analyzer did not answer. */
export class Failure extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

let answeredAt = Date.now();

/** Return the analyzer's time at its last answer, so that ages ignore this machine's clock and stop in an outage. */
export const now = () => answeredAt;

export async function get(path, options = {}) {
  const token = storedToken();
  let response, text;
  try {
    response = await fetch(path + query(options), {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      cache: "no-store",
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    throw new Failure(0, "");
  }
  const body = parsed(text);
  if (!response.ok || !body) throw new Failure(body || response.status < 500 ? response.status : 0, errorDetail(body));
  answeredAt = Date.parse(response.headers.get("Date")) || Date.now();
  return body;
}

/** Fetch a list's items over several pages. `more` is true if some were left out. */
export async function list(kind, options, max = Infinity) {
  const items = [];
  let cursor = null;
  for (let pages = 0; pages < MAX_PAGES && items.length < max; pages++) {
    const page = await get(`v1/${kind}`, { ...options, limit: Math.min(1000, max - items.length), cursor });
    items.push(...page[kind]);
    if (!(cursor = page.next)) break;
  }
  return { items, more: Boolean(cursor) };
}

/** Await a request for a part of a view that may be missing. On 404 or 422, return `{missing: reason}`. */
export async function optional(asked) {
  try {
    return await asked;
  } catch (error) {
    if (error.status === 404 || error.status === 422) return { missing: error.message };
    throw error;
  }
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null; // such as a proxy's error page
  }
}

function errorDetail(body) {
  const detail = body?.detail ?? "";
  return Array.isArray(detail) ? detail.map((one) => `${one.loc.at(-1)}: ${one.msg}.`).join(" ") : String(detail);
}

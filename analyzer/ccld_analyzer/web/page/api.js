// Asks the analyzer. Addresses are relative, so that a proxy may serve the page under a prefix.

import { storedToken } from "./token.js";
import { query } from "./routes.js";

const PATIENCE_MS = 10_000;
const MOST_PAGES = 5;

/** `status` is 0 if nothing answered. */
export class Failure extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

let answeredAt = Date.now();

/** When the analyzer last answered, by its own clock: ages neither depend on this machine's nor grow in an outage. */
export const now = () => answeredAt;

export async function get(path, options = {}) {
  const token = storedToken();
  let response, text;
  try {
    response = await fetch(path + query(options), {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      cache: "no-store",
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    text = await response.text();
  } catch {
    throw new Failure(0, "");
  }
  const body = parsed(text);
  if (!response.ok || !body) throw new Failure(body || response.status < 500 ? response.status : 0, complaint(body));
  answeredAt = Date.parse(response.headers.get("Date")) || Date.now();
  return body;
}

/** A list's items, over several pages. `more` says that some were left. */
export async function list(kind, options, most = Infinity) {
  const items = [];
  let cursor = null;
  for (let pages = 0; pages < MOST_PAGES && items.length < most; pages++) {
    const page = await get(`v1/${kind}`, { ...options, limit: Math.min(1000, most - items.length), cursor });
    items.push(...page[kind]);
    if (!(cursor = page.next)) break;
  }
  return { items, more: Boolean(cursor) };
}

/** For a part of a view that may be missing while the rest is shown. */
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
    return null; // a proxy's own page
  }
}

function complaint(body) {
  const detail = body?.detail ?? "";
  return Array.isArray(detail) ? detail.map((one) => `${one.loc.at(-1)}: ${one.msg}.`).join(" ") : String(detail);
}

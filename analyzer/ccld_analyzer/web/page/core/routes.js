// The page's addresses. Filters, pages and the heat map's zoom are in them, so a link shows what its sender saw.

/** Build an address from a path's parts and the options that have a value. */
export function link(parts, options = {}) {
  return `#/${parts.map(encodeURIComponent).join("/")}${query(options)}`;
}

export function query(options) {
  const pairs = Object.entries(options).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const given = pairs.filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${given.map(([name, value]) => `${name}=${encodeURIComponent(value)}`).join("&")}` : "";
}

export const jobLink = (job, attempt, options) => link(["jobs", job], { attempt, ...options });
export const diagnosisLink = (id) => link(["diagnoses", id]);
export const hostLink = (host) => link(["hosts"], { host });

export function currentRoute() {
  const hash = location.hash.slice(1);
  const [path, search = ""] = hash.startsWith("token=") ? ["", hash] : cut(hash, "?");
  const [view, name] = cut(path.replace(/^\//, ""), "/").map(decode);
  // Not URLSearchParams, which takes a token's + for a space.
  const options = Object.fromEntries(search.split("&").map((pair) => cut(pair, "=").map(decode)));
  return { view: view || "jobs", name, options };
}

/** Return the current address, with some options changed. */
export function changed(options) {
  const route = currentRoute();
  const parts = route.name ? [route.view, route.name] : route.view === "jobs" ? [] : [route.view];
  return link(parts, { ...route.options, ...options });
}

/** Change options without adding to the history, so that Back does not undo a filter letter by letter. */
export function amend(options) {
  history.replaceState(null, "", changed(options));
  dispatchEvent(new Event("amended"));
}

function cut(text, mark) {
  const place = text.indexOf(mark);
  return place < 0 ? [text] : [text.slice(0, place), text.slice(place + 1)];
}

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed by hand, with a bare %
  }
}

// The readers' token. It is kept until the tab closes, and never stays in the address bar or the history.

import { h } from "./dom.js";
import { changed, currentRoute } from "./routes.js";

// One proxy may serve several analyzers, each under its own prefix.
const KEY = `ccld-token ${location.pathname}`;
const FORM = /^[ -~]+$/;

let token = null;
try {
  token = sessionStorage.getItem(KEY);
} catch {
  // Storage is forbidden, so the token lasts only until a reload.
}

export const storedToken = () => token;

function keep(given) {
  if (!FORM.test(given)) return; // it could not be sent in a header
  token = given;
  try {
    sessionStorage.setItem(KEY, given);
  } catch {
    // As above.
  }
}

export function takeTokenFromAddress() {
  const given = currentRoute().options.token;
  if (given === undefined) return;
  keep(given);
  history.replaceState(null, "", changed({ token: null }));
}

export function tokenForm(retry) {
  function submit(event) {
    event.preventDefault();
    keep(event.target.elements.token.value.trim());
    event.target.reset();
    retry();
  }
  return h(
    "form.panel.token",
    { onsubmit: submit },
    h("h1", "This analyzer needs the readers' token"),
    h(
      "p.quiet",
      ["It is in the file that the analyzer was given as ", h("code", "--reader-token-file"), ". For a job under "],
      [h("code", "ccld run"), ", open the whole address that it printed."],
    ),
    h(
      "div.controls",
      h("input", {
        name: "token",
        type: "password",
        autocomplete: "off",
        "aria-label": "Token",
        required: true,
        pattern: "[ -~]+",
      }),
      h("button.primary", "Sign in"),
    ),
    token && h("p.refusal", { role: "alert" }, "The analyzer refused the last token."),
  );
}

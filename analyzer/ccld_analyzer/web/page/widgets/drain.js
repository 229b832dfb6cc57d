// The Slurm command that drains hosts, ready to paste.

import { h } from "../core/dom.js";
import { name, note } from "./parts.js";
import { joined } from "../core/words.js";

const COPIED_MS = 2000;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** `hosts` must come from REST's `drain_hosts`, which holds only names that Slurm reads as one node. */
export function drainCommand(hosts, diagnosis) {
  const reason = `ccld ${diagnosis.class}/${diagnosis.cause} ${diagnosis.id}`;
  const command = `scontrol update NodeName=${hosts.join(",")} State=DRAIN Reason=${quoted(reason)}`;
  return hosts.length > 0 && h("div.command", h("code", command), h("button", { onclick: copy }, "Copy"));
}

export const noCommand = (hosts) =>
  hosts.length > 0 && note("No command is given for ", joined(hosts.map(name), ", "), ": not a valid Slurm node name.");

async function copy({ currentTarget: button }) {
  const code = button.previousSibling;
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Browsers block the clipboard API on plain HTTP, except on localhost.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

// The Slurm command that drains hosts, ready to paste.

import { h } from "./dom.js";
import { name, note } from "./parts.js";
import { joined } from "./words.js";

const COPIED_MS = 2000;

// Slurm reads commas, brackets and ALL as several nodes, however they are quoted.
const isOneNode = (host) => /^\w[\w.-]*$/.test(host) && host.toUpperCase() !== "ALL";
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** A port that is down convicts its host, though the ranks there are only suspected of using it. */
export const convictsSuspectsHosts = (one) => one.remedy === "drain_host" && one.class === "hardware_fault";

/** As /v1/hosts has it: after a recovery, only a failed GPU is still a reason to drain. */
export function hostsToDrain(diagnosis) {
  const { remedy, resolution, cause, culprits, suspects } = diagnosis;
  if (remedy !== "drain_host" || (resolution === "recovered" && cause !== "gpu")) return [];
  const named = convictsSuspectsHosts(diagnosis) ? [...culprits, ...suspects] : culprits;
  return [...new Set(named.map((one) => one.host).filter(Boolean))];
}

export function drainCommand(hosts, diagnosis) {
  const [nodes, odd] = [hosts.filter(isOneNode), hosts.filter((host) => !isOneNode(host))];
  const reason = `ccld ${diagnosis.class}/${diagnosis.cause} ${diagnosis.id}`;
  const command = `scontrol update NodeName=${nodes.join(",")} State=DRAIN Reason=${quoted(reason)}`;
  return [
    nodes.length > 0 && h("div.command", h("code", command), h("button", { onclick: copy }, "Copy")),
    odd.length > 0 && note("No command is given for ", joined(odd.map(name), ", "), ": that is not one node's name."),
  ];
}

async function copy({ currentTarget: button }) {
  const code = button.previousSibling;
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Browsers keep that interface from a page on plain HTTP, except on localhost.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

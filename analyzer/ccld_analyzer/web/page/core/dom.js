// Builds elements and updates the page in place. Strings only become text nodes or attributes, never HTML.

// Control characters, and those that reorder or hide their neighbours.
const UNPRINTABLE = /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit"];

export const plain = (text) => String(text).replace(UNPRINTABLE, "\uFFFD");

const absent = (value) => value === null || value === undefined || value === false;

/** Build an element: h("a.name", {href}, "text"). `key` identifies it among siblings; `model` is set as a property. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (absent(value)) continue;
    if (HANDLERS.includes(name) || name === "key" || name === "model") element[name] = value;
    else element.setAttribute(name, value === true ? "" : plain(value));
  }
  const present = children.flat(Infinity).filter((child) => !absent(child));
  element.append(...present.map((child) => (child instanceof Node ? child : plain(child))));
  return element;
}

/** Define an element that `draw` fills from its `model`. The security policy lets only scripts set sizes. */
export function defineChart(tag, draw) {
  class Chart extends HTMLElement {
    #model;

    get model() {
      return this.#model;
    }

    set model(model) {
      this.replaceChildren(...draw((this.#model = model), this));
    }
  }
  customElements.define(tag, Chart);
}

/** Update `parent`'s children with minimal changes, so that focus, selection, scrolling and open details survive. */
export function patch(parent, wanted) {
  const focused = document.activeElement;
  patchChildren(parent, wanted.flat(Infinity).filter(Boolean));
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}

function patchChildren(parent, wanted) {
  const old = byIdentity([...parent.childNodes]);
  const fresh = byIdentity(wanted);
  for (const [identity, node] of old) if (!fresh.has(identity)) node.remove();
  let place = parent.firstChild;
  for (const [identity, node] of fresh) {
    const kept = old.get(identity);
    if (kept === place) place = place.nextSibling;
    else parent.insertBefore(kept ?? node, place);
    if (kept) (kept instanceof Text ? patchText : patchElement)(kept, node);
  }
}

function byIdentity(nodes) {
  const counts = new Map();
  return new Map(
    nodes.map((node) => {
      const kind = `${node.nodeName} ${node.key ?? node.classList?.[0]}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${counts.get(kind)} ${kind}`, node];
    }),
  );
}

/** Update text word by word, so that a selected host name stays selected while a number near it changes. */
function patchText(old, fresh) {
  if (old.data === fresh.data) return;
  const [before, after] = [old.data.split(" "), fresh.data.split(" ")];
  if (before.length !== after.length) return old.replaceData(0, old.length, fresh.data);
  let offset = 0;
  after.forEach((word, place) => {
    if (word !== before[place]) old.replaceData(offset, before[place].length, word);
    offset += word.length + 1;
  });
}

function patchElement(old, fresh) {
  if ("model" in fresh) return void (old.model = fresh.model);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  const value = fresh.value;
  patchChildren(old, [...fresh.childNodes]);
  const bound = old.matches("input[value], select");
  if (bound && old !== document.activeElement && old.value !== value) old.value = value;
}

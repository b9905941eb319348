// Building the page. Strings only ever become text nodes, so nothing that a peer sent is read as markup.

// These reorder or hide the text around them, so they are spelled out.
const DECEPTIVE = /[\u202a-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;
const JSON_TOKEN = /("(?:[^"\\\n]|\\.)*"(?: ?:)?|\b(?:true|false|null|\d[\d.]*)\b)/;
const MAX_COLOURED = 30_000;

const drawnFrom = new WeakMap();

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat().filter(Boolean)) {
    node.append(typeof child === "string" ? visible(child) : child);
  }
  return node;
}

function visible(text) {
  return text.replace(DECEPTIVE, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);
}

export function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Redraws only when `data` has changed, which keeps the focus, the selection and what is unfolded. */
export function draw(node, data, build) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(node) === text) return;
  drawnFrom.set(node, text);
  node.replaceChildren();
  filled(node, {}, [build(data)]);
}

export function write(id, text) {
  draw(byId(id), text, String);
}

/** `options` are pairs of a value and a label. The choice stays if it is still on offer. */
export function offer(select, options) {
  const chosen = select.value;
  draw(select, options, () => options.map(([value, label]) => html("option", { value }, label)));
  if (select.value !== chosen && options.some(([value]) => value === chosen)) select.value = chosen;
}

export function emptyRow(text) {
  return html("tr", {}, html("td", { colspan: 5, class: "empty" }, text));
}

export function coloured(code) {
  if (code.length > MAX_COLOURED) return code;
  return code.split(JSON_TOKEN).map((part, index) => {
    if (index % 2 === 0 || part.endsWith(":")) return part;
    return html("span", { class: part.startsWith('"') ? "string" : "literal" }, part);
  });
}

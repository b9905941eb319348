// The catalog, a page at a time, from the same code that answers the model.

import { latest } from "./api.js";
import { byId, coloured, draw, html, offer, write } from "./elements.js";
import { bytes, count, number } from "./format.js";

const TYPING_PAUSE_MS = 120;

const [query, server, outputs] = ["query", "server", "outputs"].map(byId);
const ask = latest();
const unfolded = new Set(); // The names of the open tools, which stay open when the catalog changes.
let endpoint, loadedFor, typing;
let offsets = [0]; // Of each page up to the one that is shown.
let nextOffset = null;

query.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => turnTo([0]), TYPING_PAUSE_MS);
});
for (const control of [server, outputs, byId("source")]) control.addEventListener("change", () => turnTo([0]));
byId("previous").addEventListener("click", () => offsets.length > 1 && turnTo(offsets.slice(0, -1)));
byId("next").addEventListener("click", () => nextOffset !== null && turnTo([...offsets, nextOffset]));
byId("show-listed").addEventListener("click", () => byId("source").querySelector("[value=listed]").click());
addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("select, [type=search], [type=password]");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping) return;
  event.preventDefault();
  query.focus();
});

export function showCatalog(status) {
  if (endpoint?.name !== status.endpoint.name) {
    offsets = [0];
    byId("source").querySelector(`[value=${status.endpoint.searched.length ? "search" : "listed"}]`).checked = true;
  }
  endpoint = status.endpoint;
  write("catalog-summary", `${count(endpoint.tools, "tool")}, ${number(endpoint.exposed)} exposed`);
  offer(server, [["", "All servers"], ...endpoint.searched.map((name) => [name, name])]);
  const state = JSON.stringify([endpoint, status.upstreams.map((each) => each.state)]);
  if (state !== loadedFor) load();
  loadedFor = state;
}

function turnTo(pages) {
  [offsets, nextOffset] = [pages, null];
  byId("tools").scrollTop = 0;
  load();
}

async function load() {
  const source = byId("source").querySelector(":checked").value;
  server.hidden = byId("with-outputs").hidden = source !== "search";
  query.placeholder = `${source === "search" ? "Search as the model would" : "Filter the listed tools"} (press /)`;
  const terms = { query: query.value, server: server.value, detail: outputs.checked ? "all" : "full" };
  try {
    const page = await ask(source, { endpoint: endpoint.name, offset: offsets.at(-1), ...terms });
    if (page) showPage(page);
  } catch (error) {
    loadedFor = null; // The next status tries again.
    showPage({ answer: { error } });
  }
}

function showPage({ answer: { tools = [], hasMore, unavailable = [], error }, bytes: size, originals = {}, exposed = [] }) {
  const offset = offsets.at(-1);
  nextOffset = hasMore ? offset + (tools.length || 1) : null;
  byId("previous").ariaDisabled = offsets.length === 1;
  byId("next").ariaDisabled = nextOffset === null;

  const nothing = html("p", { class: "empty" }, error?.message ?? "No tool was found.");
  const entries = () => tools.map((tool) => entry(tool, Object.hasOwn(originals, tool.name) && originals[tool.name]));
  draw(byId("tools"), [tools, error?.message, endpoint.revision], () => (tools.length ? entries() : nothing));
  write("exposed-names", `Listed directly, and so not searched: ${some(exposed)}.`);
  byId("exposed-note").hidden = !exposed.length;
  const range = `${number(offset + 1)} to ${number(offset + tools.length)}`;
  write("found", tools.length ? `${range}, in ${bytes(size)}` : "No tools");

  const notes = [
    unavailable.length && `Unavailable: ${some(unavailable)}.`,
    endpoint.leftOut.length && `Not shown, since their tools depend on the caller or route: ${some(endpoint.leftOut)}.`,
  ].filter(Boolean);
  write("catalog-note", notes.join(" "));
  byId("catalog-note").hidden = !notes.length;
}

function some(names) {
  return names.slice(0, 5).join(", ") + (names.length > 5 ? ` and ${names.length - 5} more` : "");
}

/** `original` is the server's own name for the tool, if the published one does not show it. */
function entry(tool, original) {
  const summary = html(
    "summary",
    {},
    html("code", {}, tool.name),
    original && html("bdi", {}, original),
    hint(tool.annotations),
    "shortened" in tool && html("span", { class: "tag warn" }, "too large for the model"),
    html("p", { class: "quiet" }, typeof tool.description === "string" && tool.description),
  );
  const details = html("details", { class: "tool" }, summary, html("div", { class: "schemas" }));
  details.addEventListener("toggle", () => {
    unfolded[details.open ? "add" : "delete"](tool.name);
    if (details.open && !details.querySelector("pre")) showWhole(details, tool);
  });
  details.open = unfolded.has(tool.name);
  return details;
}

function hint(annotations) {
  if (annotations?.readOnlyHint === true) return html("span", { class: "tag" }, "read-only");
  return annotations?.destructiveHint === true && html("span", { class: "tag warn" }, "destructive");
}

/** The gateway sends each schema as text, since JavaScript would round a large number in it. */
async function showWhole(details, { name, shortened }) {
  const [summary, body] = details.children;
  try {
    const tool = await latest()("tool", { endpoint: endpoint.name, name });
    const size = `It takes ${bytes(tool.bytes)}, so the model is shown a shortened form, and opens it in parts.`;
    const parts = Object.entries(tool.schemas).flatMap(([title, text]) => [html("h3", {}, title), html("pre", {}, coloured(text))]);
    draw(summary.querySelector("p"), tool.description, String);
    body.replaceChildren(...(shortened ? [html("p", { class: "quiet" }, size)] : []), ...parts);
  } catch (error) {
    body.replaceChildren(html("p", { class: "bad" }, error.message));
  }
}

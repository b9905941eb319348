// The catalog, a page at a time, from the same code that answers the model.

import { latest } from "./api.js";
import { byId, coloured, draw, html, offer, write } from "./elements.js";
import { bytes, count, number } from "./format.js";

const TYPING_PAUSE_MS = 120;
const SCHEMAS = { inputSchema: "Input schema", outputSchema: "Output schema" };

const [query, server, outputs] = ["query", "server", "outputs"].map(byId);
const ask = latest();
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
  byId("search").hidden = byId("with-outputs").hidden = source !== "search";
  const terms = { query: query.value, server: server.value, detail: outputs.checked ? "all" : "full" };
  try {
    const page = await ask(source, { endpoint: endpoint.name, offset: offsets.at(-1), ...terms });
    if (page) showPage(page);
  } catch (error) {
    loadedFor = null; // The next status tries again.
    showPage({ answer: { error } });
  }
}

function showPage({ answer: { tools = [], hasMore, unavailable = [], error }, bytes: size }) {
  const offset = offsets.at(-1);
  const tooLarge = error?.kind === "OutputLimitExceeded"; // Next steps over that one tool.
  nextOffset = hasMore || tooLarge ? offset + (tools.length || 1) : null;
  byId("previous").ariaDisabled = offsets.length === 1;
  byId("next").ariaDisabled = nextOffset === null;

  const nothing = html("p", { class: "empty" }, error?.message ?? "No tool was found.");
  draw(byId("tools"), [tools, error?.message], () => (tools.length ? tools.map(entry) : nothing));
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

function entry(tool) {
  const summary = html(
    "summary",
    {},
    html("code", {}, tool.name),
    hint(tool.annotations),
    html("p", { class: "quiet" }, typeof tool.description === "string" && tool.description),
  );
  const details = html("details", { class: "tool" }, summary);
  details.addEventListener("toggle", () => details.append(schemas(tool)), { once: true });
  return details;
}

function hint(annotations) {
  if (annotations?.readOnlyHint === true) return html("span", { class: "tag" }, "read-only");
  return annotations?.destructiveHint === true && html("span", { class: "tag warn" }, "destructive");
}

function schemas(tool) {
  const parts = Object.entries(SCHEMAS).filter(([field]) => field in tool).flatMap(([field, title]) => [
    html("h3", {}, title),
    html("pre", {}, coloured(JSON.stringify(tool[field], null, 2))),
  ]);
  return html("div", { class: "schemas" }, parts);
}

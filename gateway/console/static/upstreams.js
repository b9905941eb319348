// Each upstream's state, with those that need attention first.

import { byId, draw, emptyRow, html, write } from "./elements.js";
import { age, bytes, number } from "./format.js";

const TONES = { down: "bad", starting: "warn", ready: "good", idle: "", unused: "" };
const STATES = Object.keys(TONES);
const FILTER_FROM = 9;
const WITHHELD_SHOWN = 3;
// A remote server can stop without a word, so after this many seconds of silence it is not shown as ready.
const TRUSTED_SECONDS = 60;

const filter = byId("upstream-filter");
let upstreams = [];

filter.addEventListener("input", drawRows);

export function showUpstreams(status) {
  upstreams = status.upstreams.map(withSilence).toSorted((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state));
  const groups = Map.groupBy(upstreams, (each) => each.state);
  write("upstream-summary", [...groups].map(([state, group]) => `${group.length} ${state}`).join(", "));
  filter.hidden = upstreams.length < FILTER_FROM && !filter.value;
  drawRows();
}

function withSilence({ reachedAgo, running, ...upstream }) {
  const silent = upstream.state === "ready" && upstream.transport !== "stdio" && reachedAgo >= TRUSTED_SECONDS;
  return { ...upstream, silence: silent && `reached ${age(reachedAgo)} ago` };
}

function drawRows() {
  const wanted = filter.value.trim().toLowerCase();
  const shown = upstreams.filter((each) => `${each.name} ${each.state}`.toLowerCase().includes(wanted));
  const nothing = wanted ? "No upstream matches." : "The config names no upstream.";
  draw(byId("upstream-rows"), shown, () => (shown.length ? shown.flatMap(rows) : emptyRow(nothing)));
}

function rows(upstream) {
  const { name, transport, instances, state, silence, revision, tools, bytesSaved } = upstream;
  const kind = instances > 1 ? `${transport} \u00d7${instances}` : transport;
  const main = html(
    "tr",
    {},
    html("td", {}, html("b", {}, name), html("span", { class: "tag wide" }, kind)),
    html("td", {}, html("span", { class: `state ${silence ? "" : TONES[state]}` }, silence || state)),
    html("td", { class: "quiet" }, revision),
    html("td", { class: "number" }, number(tools)),
    html("td", { class: "number quiet wide" }, bytes(bytesSaved)),
  );
  const detail = ([tone, text]) => html("tr", { class: "detail" }, html("td", { colspan: 5, class: tone }, text));
  return [main, ...details(upstream).map(detail)];
}

function details({ error, lastError, withheld }) {
  const lines = withheld.slice(0, WITHHELD_SHOWN).map(({ name, reason }) => ["", `${name} is withheld: ${reason}`]);
  if (withheld.length > WITHHELD_SHOWN) {
    lines.push(["", `${number(withheld.length - WITHHELD_SHOWN)} more are withheld; toolway check lists them.`]);
  }
  if (error) return [["bad", error], ...lines];
  return lastError ? [["", `Last error: ${lastError}`], ...lines] : lines;
}

// Work that has outlived its request, and searches that found nothing good. Each shows only if there is some.

import { origin } from "./calls.js";
import { byId, draw, html, write } from "./elements.js";
import { count, elapsed } from "./format.js";

export function showRunning({ running, upstreams, now }) {
  const calls = upstreams.reduce((sum, each) => sum + each.running, 0);
  const row = (work) => html(
    "tr",
    {},
    html("td", {}, html("code", {}, work.name), html("p", { class: "quiet" }, work.message), origin(work)),
    html("td", { class: "number" }, elapsed(now - work.at)),
  );
  draw(byId("running-rows"), [running, Math.floor(now)], () => running.map(row));
  write("running-summary", `${count(running.length, "long call")}; ${count(calls, "call")} open at the servers`);
  byId("running").hidden = !running.length;
}

export function showWeakSearches({ weakSearches, totals }) {
  const hidden = "The query is kept only with telemetry.keep_queries: true.";
  const row = (search) => html(
    "tr",
    {},
    html("td", {}, search.query ?? html("span", { class: "quiet" }, hidden), origin(search)),
    html("td", {}, search.best ? html("code", {}, search.best) : "None"),
  );
  draw(byId("weak-rows"), weakSearches, () => weakSearches.map(row));
  write("weak-summary", `${totals.weakSearches} of ${count(totals.searches, "search", "searches")} found no good match`);
  byId("weak").hidden = !weakSearches.length;
}

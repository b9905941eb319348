// The recent calls: a plot of their latency, and a table.

import { byId, draw, emptyRow, html, svg, write } from "./elements.js";
import { duration, timeOfDay } from "./format.js";

const OUTCOMES = {
  ok: ["good", "ok"],
  tool_error: ["bad", "tool error"],
  protocol_error: ["bad", "protocol error"],
  refused: ["bad", "refused"],
  unavailable: ["bad", "unavailable"],
  unknown: ["bad", "no answer"],
  cancelled: ["", "cancelled"],
};
const AUDITED = ["reason", "guard", "confirmed_by", "approved_by", "refused_by"];
const FEWEST_BARS = 40;

const failedOnly = byId("failed-only");
let calls = []; // Newest first.

failedOnly.addEventListener("change", drawCalls);

export function showCalls(status) {
  calls = status.calls;
  write("call-summary", calls.length ? `the last ${calls.length}` : "");
  drawCalls();
}

const failed = (call) => OUTCOMES[call.outcome]?.[0] === "bad";

function drawCalls() {
  const shown = failedOnly.checked ? calls.filter(failed) : calls;
  const nothing = emptyRow(failedOnly.checked ? "No recent call failed." : "No calls yet.");
  draw(byId("call-rows"), shown, () => (shown.length ? shown.map(row) : nothing));
  byId("latency").hidden = !shown.length;
  if (shown.length) draw(byId("plot"), shown.toReversed(), plot);
}

/** When, by whom and where. It stands under the name, so that it fits a phone too. */
export function origin({ at, caller, endpoint, details }) {
  return html("p", { class: "origin" }, `${timeOfDay(at)} \u00b7 ${details?.who ?? caller} \u00b7 ${endpoint}`);
}

function row(call) {
  const { name, method, outcome, ms, error, details } = call;
  const [tone, label] = OUTCOMES[outcome] ?? ["", outcome];
  const kind = method !== "tools/call" && html("span", { class: "tag" }, method);
  const tags = AUDITED.filter((field) => field in details).map((field) => {
    return html("span", { class: "tag" }, `${field.replace("_", " ")}: ${details[field]}`);
  });
  return html(
    "tr",
    {},
    html("td", {}, html("code", {}, name), kind, tags, origin(call), error && html("p", { class: "reason" }, error)),
    html("td", {}, html("span", { class: `state ${tone}` }, label)),
    html("td", { class: "number" }, duration(ms)),
  );
}

/** A bar a call, oldest first, on a log scale. Positions are percentages, so it fits any width. */
function plot(shown) {
  const slowest = Math.max(...shown.map((call) => call.ms));
  const [low, high] = [-1, Math.ceil(Math.log10(Math.max(slowest, 10)))];
  const top = (ms) => Math.min(100, (100 * (high - Math.log10(ms))) / (high - low));
  const slot = 100 / Math.max(shown.length, FEWEST_BARS);
  byId("plot").ariaLabel = `Latency of ${shown.length} calls; the slowest took ${duration(slowest)}`;

  const grid = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step)).flatMap((ms) => {
    const y = `${top(ms)}%`;
    const label = svg("text", { x: -8, y, dy: 4, "text-anchor": "end" }, duration(ms));
    return [svg("line", { x2: "100%", y1: y, y2: y }), label];
  });
  const bars = shown.map((call, index) => {
    const y = Math.min(top(call.ms), 97); // A refusal takes no time, and must still show.
    const place = { x: `${index * slot}%`, y: `${y}%`, width: `${slot * 0.7}%`, height: `${100 - y}%` };
    const tip = svg("title", {}, `${call.name}: ${duration(call.ms)}, ${call.outcome}`);
    return svg("rect", { ...place, rx: 1.5, class: failed(call) ? "bad" : "" }, tip);
  });
  // A failure is often the shortest bar, so it also gets a mark under the axis.
  const mark = (index) => svg("circle", { cx: `${(index + 0.35) * slot}%`, cy: "100%", r: 2.5, class: "bad" });
  const marks = shown.map((call, index) => failed(call) && mark(index));
  const span = `${timeOfDay(shown[0].at)} to ${timeOfDay(shown.at(-1).at)}`;
  return [...grid, ...bars, ...marks, svg("text", { y: "100%", dy: 23 }, span)];
}

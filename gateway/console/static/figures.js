// The row of figures at the top.

import { byId, write } from "./elements.js";
import { bytes, count, duration, number } from "./format.js";

export function showFigures({ endpoint, totals, calls }) {
  showContext(endpoint);
  write("call-count", number(totals.calls));
  write("call-note", `${number(totals.failed)} failed, ${count(totals.searches, "search", "searches")}`);
  showLatency(calls.filter((call) => call.outcome !== "refused").map((call) => call.ms));
  write("mirrors", bytes(totals.mirrorBytes));
  write("mirror-note", `${count(totals.overflows, "answer")} overflowed`);
}

function showContext({ directBytes, listedBytes }) {
  const saved = directBytes - listedBytes;
  write("saved", saved > 0 ? `${Math.floor((1000 * saved) / directBytes) / 10}%` : "None");
  write("saved-note", saved > 0 ? `${bytes(saved)} less on every turn` : "Too few tools are behind search");
  for (const [name, size] of [["direct", directBytes], ["listed", listedBytes]]) {
    write(`${name}-bytes`, bytes(size));
    byId(`${name}-bar`).style.width = `${(100 * size) / Math.max(directBytes, listedBytes)}%`;
  }
}

function showLatency(times) {
  times.sort((a, b) => a - b);
  const percentile = (share) => duration(times[Math.ceil(share * times.length) - 1]);
  write("median", times.length ? percentile(0.5) : "None");
  write("median-note", times.length ? `p95 ${percentile(0.95)}, last ${times.length}` : "No calls yet");
}

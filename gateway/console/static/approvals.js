// The calls that wait for an administrator. A card is built once, so a refresh never disturbs a note or a click.

import { latest, post } from "./api.js";
import { byId, coloured, html, write } from "./elements.js";
import { age, count, timeOfDay } from "./format.js";

// JSON leaves these as they are, and the reader could not see them.
const INVISIBLE = /[^\P{C}\n]|[^\P{Z} ]/gu;
const SETTLE_MS = 700;

const [panel, list] = ["approvals", "approval-list"].map(byId);
const ask = latest();
const cards = new Map();
let movedAt = -Infinity;

export async function showApprovals(status) {
  if (!status.approvals && !cards.size) return void (panel.hidden = true);
  try {
    const answer = await ask("approvals", { known: [...cards.keys()] });
    if (answer) show(answer, status.now);
  } catch (error) {
    write("approval-summary", error.message);
  }
  panel.hidden = false;
}

function show({ requests, more }, now) {
  for (const id of cards.keys()) if (!requests.some((request) => request.id === id)) remove(id);
  for (const request of requests) {
    if (cards.has(request.id) || !request.tool) continue;
    cards.set(request.id, card(request));
    list.append(cards.get(request.id).node);
  }
  for (const { expiry, expiresAt } of cards.values()) expiry.textContent = `expires in ${age(expiresAt - now)}`;
  write("approval-summary", cards.size ? `${count(cards.size + more, "call")} waiting` : "No call is waiting.");
}

function remove(id) {
  cards.get(id)?.node.remove();
  cards.delete(id);
  movedAt = performance.now();
}

function card({ id, tool, caller, who, endpoint, route, why, at, expiresAt, own, arguments: text }) {
  const person = who === caller ? caller : `${who} (${caller})`;
  const expiry = html("span", { class: "state warn" });
  const problem = html("p", { class: "bad", role: "alert" });
  const note = html("input", { type: "text", maxlength: 500, placeholder: "A note for the caller, if you refuse" });
  const [refuse, approve] = [html("button", {}, "Refuse"), html("button", { class: "primary" }, "Approve")];
  note.ariaLabel = "Note";
  approve.disabled = own;

  async function decide(approved) {
    // When a card goes, the next one moves under the pointer, and must not take a click that was meant for it.
    if (approved && performance.now() - movedAt < SETTLE_MS) {
      problem.textContent = "The list has just moved. Check this call, and approve it again.";
      return;
    }
    try {
      await post("approvals", { id, approve: approved, note: note.value });
      remove(id);
    } catch (error) {
      problem.textContent = error.message;
    }
  }
  refuse.addEventListener("click", () => decide(false));
  approve.addEventListener("click", () => decide(true));

  const place = [endpoint, ...Object.entries(route).map(([name, value]) => `${name}=${value}`)].join(", ");
  const spelled = text.replace(INVISIBLE, (each) => `\\u{${each.codePointAt(0).toString(16)}}`);
  const size = `${count(spelled.split("\n").length, "line")}, ${count(spelled.length, "character")}`;
  const node = html(
    "article",
    { class: "approval", "aria-label": `${person} asks to run ${tool}` },
    html("header", {}, html("p", {}, html("b", {}, person), " asks to run ", html("code", {}, tool)), expiry),
    html("p", { class: "quiet" }, [why, `At ${timeOfDay(at)}, on ${place}.`].join(" ").trim()),
    html("pre", { tabindex: 0, role: "group", "aria-label": "Arguments" }, coloured(spelled)),
    html(
      "footer",
      {},
      html("span", { class: "quiet" }, own ? "This is your own call, so another admin must approve it." : size),
      note,
      refuse,
      approve,
    ),
    problem,
  );
  return { node, expiry, expiresAt };
}

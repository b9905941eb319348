// Asks for the status while the page is in view, and hands it to each panel.

import { key, latest } from "./api.js";
import { showApprovals } from "./approvals.js";
import { showCalls } from "./calls.js";
import { showCatalog } from "./catalog.js";
import { showConnect } from "./connect.js";
import { byId, offer, write } from "./elements.js";
import { showFigures } from "./figures.js";
import { age } from "./format.js";
import { showUpstreams } from "./upstreams.js";

const REFRESH_MS = 2000;
const THEME = "toolway.theme";
const PANELS = [showApprovals, showFigures, showUpstreams, showCalls, showCatalog, showConnect];

const [endpoint, theme, unlock] = ["endpoint", "theme", "unlock"].map(byId);
const main = document.querySelector("main");
const ask = latest();
let timer;

theme.value = localStorage.getItem(THEME) ?? theme.value;
document.documentElement.style.colorScheme = theme.value;
theme.addEventListener("change", () => {
  document.documentElement.style.colorScheme = theme.value;
  localStorage.setItem(THEME, theme.value);
});
unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  unlock.reset();
  refresh();
});
byId("lock").addEventListener("click", lock);
endpoint.addEventListener("change", refresh);
document.addEventListener("visibilitychange", () => !document.hidden && unlock.hidden && refresh());
refresh();

async function refresh() {
  clearTimeout(timer);
  try {
    const status = await ask("status", { endpoint: endpoint.value });
    if (!status) return;
    show(status);
  } catch (error) {
    if (error.needsKey) return askForKey(error.message);
    showLink("bad", "Offline", `${error.message} ${main.hidden ? "" : "This is the last that it said."}`);
  }
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
}

function show(status) {
  const endpoints = Object.entries(status.endpoints);
  offer(endpoint, endpoints.map(([name, path]) => [name, `${name}: ${path}`]));
  endpoint.hidden = endpoints.length < 2;
  write("about", `${status.version}, up for ${age(status.now - status.startedAt)}`);
  showLink("good", "Live");
  for (const showPanel of PANELS) showPanel(status);
  [main.hidden, unlock.hidden, byId("lock").hidden] = [false, true, !key.get()];
}

function showLink(tone, label, trouble = "") {
  byId("link").className = `state ${tone}`;
  write("link", label);
  write("trouble", trouble);
  byId("trouble").hidden = !trouble;
}

function askForKey(reason) {
  if (!main.hidden) return lock();
  write("refusal", key.get() ? reason : "");
  key.forget();
  showLink("", "Locked");
  unlock.hidden = false;
  byId("key").focus();
}

/** Loading afresh leaves nothing on the page of what the key had shown. */
function lock() {
  key.forget();
  location.reload();
}

// Asks for the status while the page is in view, and hands it to each panel.

import { key, latest } from "./api.js";
import { showApprovals } from "./approvals.js";
import { showCalls } from "./calls.js";
import { showCatalog } from "./catalog.js";
import { chooseSnippets, showConnect } from "./connect.js";
import { byId, offer, write } from "./elements.js";
import { showFigures } from "./figures.js";
import { age } from "./format.js";
import { showNotices } from "./notices.js";
import { showUpstreams } from "./upstreams.js";
import { showRunning, showWeakSearches } from "./work.js";

const REFRESH_MS = 2000;
const THEME = "toolway.theme";
const PANELS = [
  showFigures, showUpstreams, showCalls, showCatalog, showConnect,
  showNotices, showApprovals, showRunning, showWeakSearches,
];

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
endpoint.addEventListener("change", () => {
  history.replaceState(null, "", `#${endpoint.value}`); // A reload or a bookmark then keeps the choice.
  chooseSnippets(endpoint.value);
  refresh();
});
document.addEventListener("visibilitychange", () => !document.hidden && unlock.hidden && refresh());
offerSignIn();
refresh();

async function refresh() {
  clearTimeout(timer);
  try {
    const status = await ask("status", { endpoint: endpoint.value || location.hash.slice(1) });
    if (!status) return;
    show(status);
  } catch (error) {
    if (error.needsKey) return askForKey(error);
    showLink("bad", "Offline", `${error.message} ${main.hidden ? "" : "This is the last that it said."}`);
  }
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
}

function show(status) {
  const endpoints = Object.entries(status.endpoints);
  offer(endpoint, endpoints.map(([name, path]) => [name, `${name}: ${path}`]));
  endpoint.value = status.endpoint.name;
  endpoint.hidden = endpoints.length < 2;
  write("about", `${status.version}, up for ${age(status.now - status.startedAt)}`);
  const inForce = !status.config.rejected;
  showLink(inForce ? "good" : "warn", inForce ? "Live" : "Config rejected");
  for (const showPanel of PANELS) showPanel(status);
  [main.hidden, unlock.hidden, byId("lock").hidden] = [false, true, !key.get()];
}

/** With a sign-in, its cookie opens the data routes, and no key has to be typed. */
async function offerSignIn() {
  const account = await latest()("sign-in", {}).then((answer) => answer.account, () => null);
  if (!account) return;
  [byId("account").href, byId("sign-in").href] = [account, `${account}/sign-in?next=/console`];
  byId("account").hidden = byId("sign-in").hidden = false;
}

function showLink(tone, label, trouble = "") {
  byId("link").className = `state ${tone}`;
  write("link", label);
  write("trouble", trouble);
  byId("trouble").hidden = !trouble;
  main.classList.toggle("stale", Boolean(trouble));
}

function askForKey({ message, status }) {
  if (!main.hidden) return lock();
  write("refusal", key.get() || status === 403 ? message : "");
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

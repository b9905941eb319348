// The settings that point each client at the chosen endpoint.

import { latest } from "./api.js";
import { byId, coloured, draw, html, write } from "./elements.js";

const ask = latest();
let endpoints = {}; // Those of every endpoint, so that the right one can be shown while offline.
let chosen, loadedFor;

byId("clients").addEventListener("change", showSnippet);
byId("copy").addEventListener("click", copy);

export async function showConnect({ endpoint, config }) {
  chooseSnippets(endpoint.name);
  if (loadedFor === config.revision) return;
  try {
    const answer = await ask("connect", { base: new URL(".", location), all: true });
    if (!answer) return;
    [endpoints, loadedFor] = [answer.endpoints, config.revision];
    showSnippet();
  } catch (error) {
    write("advice", error.message);
  }
}

export function chooseSnippets(name) {
  if (name === chosen) return;
  chosen = name;
  showSnippet();
}

function choice(title, index) {
  const input = html("input", { type: "radio", name: "client", value: index });
  input.checked = index === 0;
  return html("label", {}, input, title);
}

function showSnippet() {
  const { url = "", clients } = Object.hasOwn(endpoints, chosen) ? endpoints[chosen] : {};
  write("url", url);
  write("copy", "Copy");
  byId("copy").disabled = !clients;
  if (!clients) return draw(byId("snippet"), "", coloured);
  draw(byId("clients"), clients.map((client) => client.title), (titles) => titles.map(choice));
  const { snippet, file, notes } = clients[byId("clients").querySelector(":checked").value];
  draw(byId("snippet"), snippet, coloured);
  write("advice", [`Add it to ${file}.`, ...notes].join(" "));
}

async function copy() {
  try {
    await navigator.clipboard.writeText(byId("snippet").textContent);
    write("copy", "Copied");
  } catch {
    // Browsers keep the clipboard from pages on plain HTTP, except on loopback.
    getSelection().selectAllChildren(byId("snippet"));
    write("copy", "Selected");
  }
}

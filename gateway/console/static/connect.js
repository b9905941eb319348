// The settings that point each client at the chosen endpoint.

import { latest } from "./api.js";
import { byId, coloured, draw, html, write } from "./elements.js";

const ask = latest();
let clients = [];

byId("clients").addEventListener("change", showSnippet);
byId("copy").addEventListener("click", copy);

export async function showConnect({ endpoint }) {
  try {
    const answer = await ask("connect", { endpoint: endpoint.name, base: new URL(".", location) });
    if (!answer) return;
    clients = answer.clients;
    write("url", answer.url);
    draw(byId("clients"), clients.map((client) => client.title), (titles) => titles.map(choice));
    showSnippet();
  } catch (error) {
    write("advice", error.message);
  }
}

function choice(title, index) {
  const input = html("input", { type: "radio", name: "client", value: index });
  input.checked = index === 0;
  return html("label", {}, input, title);
}

function showSnippet() {
  const { snippet, file, notes } = clients[byId("clients").querySelector(":checked").value];
  draw(byId("snippet"), snippet, coloured);
  write("advice", [`Add it to ${file}.`, ...notes].join(" "));
  write("copy", "Copy");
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

// What the operator has to know before trusting the rest of the page.

import { byId, draw, html } from "./elements.js";

export function showNotices({ config, replica }) {
  const rejected = "The last edit of the config was rejected, and the previous config still serves.";
  const notices = [
    config.rejected && ["bad", rejected, config.rejected],
    ...config.disabled.map(({ kind, name, reason }) => ["bad", `The ${kind} ${name} is disabled.`, reason]),
    config.unmatched.length && ["warn", "Some restrictions match nothing.", config.unmatched.join("\n")],
    replica && ["quiet", `This is the replica ${replica}.`, "Its calls, counts and servers are shown, and not the others'."],
  ].filter(Boolean);
  const banner = ([tone, title, text]) => html("p", { class: `banner ${tone}` }, html("b", {}, title), " ", text);
  draw(byId("notices"), notices, () => notices.map(banner));
  byId("notices").hidden = !notices.length;
}

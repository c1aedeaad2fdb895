// The tools that agents have saved.

import { every, get } from "./api.js";
import { runnerLink } from "./chat.js";
import { command, draw, empty, failure, h, loading, pill, put } from "./dom.js";
import { ticking } from "./format.js";

function tool({ name, version, description, code, saved, run, approved_version: approved }) {
  const state = approved === version ? pill("Approved", "good") : pill(approved ? `Version ${approved} is approved` : "Not approved");
  const title = h(".what", h("strong.mono", name), h("span.quiet", ` version ${version}`), h("p", description));
  return h(
    "details.card.tool",
    h("summary", { "data-stop": true }, title, state),
    h("pre", { tabindex: 0 }, code),
    h(
      "footer",
      h("span.quiet", "Saved ", ticking("ago", saved), run && [" by ", h("a", { href: `#/runs/${run}` }, `run ${run}`)]),
      approved !== version && command(`fumehood tool approve ${name}@${version}`),
    ),
  );
}

export function toolsPage(root, signal) {
  const [list, links] = [h(".stack", loading()), h(".buttons")];
  const none = () =>
    empty("code", "No saved tools", h("p", "An agent saves a piece of JavaScript as a tool when it works out a service. Every call that it makes passes the gateway."), h("a", { href: "#/chat" }, "Start a chat"));
  async function ask() {
    const [tools, chat] = await Promise.all([get("tools"), get("chat/runner").catch(() => ({}))]);
    draw(list, tools, () => (tools.length ? tools.map(tool) : none()));
    draw(links, chat, () => runnerLink(chat.runner));
  }
  put(root, h(".column", h("header.heading", h("h1", "Saved tools"), links), list));
  every(3000, signal, ask, (error) => draw(list, error.message, () => failure(error)));
}

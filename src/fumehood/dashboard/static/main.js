// The frame around every page: routing, notices, switches and keys.

import { overview, post, takeToken } from "./api.js";
import { approvalBanner } from "./approvals.js";
import { chatPage } from "./chat.js";
import { button, command, draw, empty, h, icon, put } from "./dom.js";
import { runPage } from "./run.js";
import { runsPage, thisRunPage } from "./runs.js";
import { toolsPage } from "./tools.js";

const PAGES = [
  [/^#?\/?$/, runsPage],
  [/^#\/this$/, thisRunPage],
  [/^#\/runs\/(\w+)(?:\/(\w+))?$/, runPage],
  [/^#\/chat$/, chatPage],
  [/^#\/tools$/, toolsPage],
];
const KEYS = [
  ["r  c  t", "Runs, chat, tools"],
  ["1 … 6", "A run's tabs"],
  ["j  k", "Next and previous; also the arrows"],
  ["Home  End", "The timeline's start; its end, and follow it"],
  ["Enter", "Open"],
  ["/", "Search"],
  ["a", "Go to the waiting approval; then Tab to its answers"],
  ["Esc", "Close, or leave a field"],
];
const main = document.querySelector("main");
const forever = new AbortController().signal;
let [leaving, locked] = [new AbortController(), false];

const lockedPage = (root) =>
  put(
    root,
    empty(
      "lock",
      "Open the link that fumehood printed",
      h("p", "It holds a token, which is new each time the dashboard starts."),
      command("fumehood dashboard"),
    ),
  );

const missingPage = (root) => put(root, empty("search", "There is no such page", h("a", { href: "#/" }, "All runs")));

function route() {
  takeToken();
  leaving.abort();
  leaving = new AbortController();
  const [pattern, page] = PAGES.find(([each]) => each.test(location.hash)) ?? [/^/, missingPage];
  const section = /^#\/(chat|tools)/.exec(location.hash)?.[0] ?? "#/";
  for (const link of document.querySelectorAll(".bar nav a")) link.ariaCurrent = link.hash === section ? "page" : null;
  const root = h(".page");
  put(main, root);
  (locked ? lockedPage : page)(root, leaving.signal, ...pattern.exec(location.hash).slice(1));
  overview.refresh?.();
}

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", (root.dataset.theme = next === system ? "" : next));
}

function showKeys() {
  const rows = KEYS.map(([keys, what]) => [h("dt", keys.split("  ").map((key) => h("kbd", key))), h("dd", what)]);
  const close = button("", "Close", () => dialog.close());
  const dialog = h("dialog", { "aria-label": "Keys", onclose: () => dialog.remove() }, h("h2", "Keys"), h("dl.keys", rows), close);
  document.body.append(dialog);
  dialog.showModal();
}

const freeze = (frozen) => () => post("freeze", { frozen }).then(overview.refresh);

function frame() {
  const { now, error } = overview;
  if (locked !== (error?.status === 401)) {
    locked = !locked;
    route();
  }
  const frozen = !error && now.frozen;
  const notice = error && !locked && (error.status ? error.message : "The dashboard has ended, so this is how things last stood.");
  draw(document.getElementById("notices"), [notice, frozen], () => [
    notice && h("p.notice.bad", icon("alert"), h("span", notice), !error.status && command("fumehood dashboard")),
    frozen && h("p.notice", icon("freeze"), h("span", "Writes are frozen in every run."), button("small", "Lift the freeze", freeze(false))),
  ]);
  const named = (label) => ({ title: label, "aria-label": label, "data-key": label });
  draw(document.getElementById("switches"), !error && !frozen, () => [
    !error && !frozen && button("plain", [icon("freeze"), h("span.wide", "Freeze writes")], freeze(true), named("Freeze writes")),
    button("plain", icon("theme"), switchTheme, named("Light or dark")),
    button("plain.wide", icon("keys"), showKeys, named("Keys")),
  ]);
}

function step(by) {
  const stops = [...main.querySelectorAll("[data-stop]")];
  (stops[stops.indexOf(document.activeElement) + by] ?? (by > 0 && stops[0]))?.focus?.();
}

function onkeydown(event) {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  if (event.target.matches("input, textarea")) return event.key === "Escape" && event.target.blur();
  const go = (page) => () => (location.hash = page);
  const tab = main.querySelectorAll(".tabs a")[Number(event.key) - 1];
  const actions = {
    r: go("#/"),
    c: go("#/chat"),
    t: go("#/tools"),
    a: () => document.querySelector(".approval")?.focus(),
    j: () => step(1),
    k: () => step(-1),
    "/": () => main.querySelector("input, textarea")?.focus(),
    "?": showKeys,
  };
  const action = tab ? () => tab.click() : actions[event.key];
  if (action) event.preventDefault();
  return action?.();
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
addEventListener("hashchange", route);
addEventListener("keydown", onkeydown);
document.addEventListener("visibilitychange", () => overview.refresh());
route();
overview.start();
overview.follow(forever, frame);
approvalBanner(document.getElementById("approvals"), forever);

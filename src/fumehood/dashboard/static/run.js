// One run: its heading, and the tab that is open.

import { every, get, overview } from "./api.js";
import { browserTab } from "./browser.js";
import { changesTab } from "./changes.js";
import { budgetsTab, dataTab } from "./data.js";
import { draw, empty, h, icon, loading, pill, put } from "./dom.js";
import { lasted, number, sentence, statusOf, titleOf } from "./format.js";
import { picturesTab } from "./pictures.js";
import { metaOf, stopButton } from "./runs.js";
import { timelineTab } from "./timeline.js";

// Each is given its element and the run's view, and returns what to call when the run has news.
const TABS = {
  timeline: ["Timeline", timelineTab, (about) => about.counts.all],
  browser: ["Browser", browserTab],
  pictures: ["Pictures", picturesTab, (about) => about.files],
  changes: ["Changes", changesTab, (about) => about.run.changed_files],
  data: ["Data", dataTab, (about) => about.places],
  budgets: ["Budgets", budgetsTab],
};
let latest = null; // so that a change of tab draws at once

function heading({ run, start, reason, verdict, private: sources }, live) {
  const marks = [start.dry_run && "dry run", start.supervised && "supervised"].filter(Boolean);
  return [
    h(
      ".what",
      h(".title", h("h1", { title: titleOf(run) }, titleOf(run)), statusOf({ ...live, ...run })),
      h(
        ".meta",
        metaOf(run),
        h("span", lasted(run)),
        marks.map((mark) => h("span", mark)),
        sources.length > 0 && h("span", h("a.private", { href: `#/runs/${run.id}/data` }, icon("lock"), "holds private data")),
      ),
      verdict.status && h("p.verdict", pill(sentence(verdict.status), verdict.status === "passed" ? "good" : "bad"), verdict.summary),
      reason && reason !== verdict.summary && h("p.verdict", `${sentence(reason)}.`),
    ),
    !run.ended && stopButton("Stop", `runs/${run.id}/stop`),
  ];
}

export function runPage(root, signal, id, chosen) {
  const name = Object.hasOwn(TABS, chosen) ? chosen : "timeline";
  const [head, body] = [h("header.run-head"), h(`.tab.${name}`, loading())];
  const numbers = Object.values(TABS).map(() => h("span.number"));
  const links = Object.entries(TABS).map(([key, [label]], at) =>
    h("a", { href: `#/runs/${id}/${key}`, "aria-current": key === name && "page" }, label, numbers[at]),
  );
  root.classList.add("run");
  put(root, head, h("nav.tabs", { "aria-label": "Views of the run" }, links), body);
  links[Object.keys(TABS).indexOf(name)].scrollIntoView({ block: "nearest", inline: "center" });
  const view = { id, signal, about: null };
  let update;

  function drawHead() {
    if (!view.about) return;
    const { run, reason, verdict, private: sources } = view.about;
    const live = run.ended ? {} : overview.now?.live.find((each) => each.id === run.id);
    const steady = [run.status, live?.waiting, live?.silent, live?.driving, reason, verdict, sources.length];
    draw(head, steady, () => heading(view.about, live));
  }

  function show(about) {
    latest = view.about = about;
    drawHead();
    Object.values(TABS).forEach(([, , amount], at) => put(numbers[at], amount?.(about) ? number(amount(about)) : null));
    update ??= TABS[name][1](body, view);
    update();
  }

  async function ask() {
    const about = await get(`runs/${id}`);
    if (!signal.aborted) show(about);
  }

  function failed(error) {
    if (error.status === 404) put(root, empty("search", "This run cannot be shown", h("p", sentence(error.message)), h("a", { href: "#/" }, "All runs")));
  }

  if (latest?.run.id === id) show(latest);
  every(700, signal, ask, failed);
  overview.follow(signal, drawHead);
}

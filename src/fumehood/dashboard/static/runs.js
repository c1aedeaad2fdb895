// Every run, the live ones first.

import { overview, post } from "./api.js";
import { button, command, draw, empty, failure, h, icon, loading, put, searchBox, toast } from "./dom.js";
import { count, folderOf, lasted, number, statusOf, ticking, titleOf } from "./format.js";

const PAGE = 50;

export function stopButton(label, path) {
  async function stop() {
    const { problems } = await post(path).finally(overview.refresh);
    for (const problem of problems) toast(problem, "bad");
    if (!problems.length) toast("Stopped. The record and the changes are kept.");
  }
  return button("danger", [icon("stop"), label], stop, { "data-key": path });
}

export const metaOf = (run) => [
  h("span.mono", run.id),
  run.project && h("span", { title: run.project }, folderOf(run)),
  run.tenant !== "default" && h("span", `tenant ${run.tenant}`),
  h("span", ticking("ago", run.started)),
];

function line(run) {
  const changed = `${count(run.changed_files, "file")} ${run.changes === "pending" ? "to review" : run.changes}`;
  return h(
    `li.${run.waiting ? "waiting" : ""}`,
    h(".state", statusOf(run)),
    h(".what", h("a", { href: `#/runs/${run.id}`, "data-stop": true, "data-key": run.id }, titleOf(run)), h(".meta", metaOf(run))),
    run.changed_files > 0 && h(`a.changed.${run.changes}`, { href: `#/runs/${run.id}/changes` }, icon("file"), changed),
    h("span.lasted", lasted(run)),
    !run.ended && stopButton("Stop", `runs/${run.id}/stop`),
  );
}

const welcome = () =>
  empty(
    "commands",
    "No runs yet",
    h("p", "Start one in a terminal, in any folder. It appears here at once."),
    command("fumehood exec -- make test"),
  );

export function runsPage(root, signal) {
  const [live, ended] = [h("section", { "aria-label": "Live runs" }, loading()), h("section", { "aria-label": "Earlier runs" })];
  const ask = (query) => {
    overview.query = { q: "", most: PAGE, ...overview.query, ...query };
    overview.refresh?.();
  };
  put(root, h(".column", h("header.heading", h("h1", "Runs"), searchBox("Search runs", (q) => ask({ q, most: PAGE }))), live, ended));
  ask({});
  signal.addEventListener("abort", () => (overview.query = {}));
  overview.follow(signal, () => {
    const { now, error } = overview;
    if (!now) return draw(live, "failed", () => failure(error));
    if (!now.query.most) return undefined;
    const isNew = !now.live.length && !now.matching && !now.query.q;
    const steady = now.live.map((run) => [run.id, run.waiting, run.silent, run.driving]);
    draw(live, [steady, isNew], () =>
      isNew
        ? welcome()
        : [
            h("header.part", h("h2", "Live", h("span.number", now.live.length)), now.live.length > 1 && stopButton("Stop all", "stop")),
            now.live.length ? h("ul.runs.card", now.live.map(line)) : h("p.card.nothing", "Nothing is running."),
          ],
    );
    return draw(ended, [now.ended, now.matching, now.query.q], () => [
      (now.matching > 0 || now.query.q) && h("header.part", h("h2", "Earlier", h("span.number", number(now.matching)))),
      now.matching > 0 ? h("ul.runs.card", now.ended.map(line)) : now.query.q && h("p.card.nothing", "No earlier run matches."),
      now.matching > now.ended.length && button("more", "Show more", () => ask({ most: now.ended.length + 4 * PAGE })),
    ]);
  });
}

/** The link of --dashboard is printed before its run has an id. */
export function thisRunPage(root, signal) {
  put(root, empty("commands", "The run is starting", h("a", { href: "#/" }, "All runs")));
  overview.follow(signal, () => {
    const own = overview.now?.own ?? [];
    if (own.length) location.replace(own.length === 1 ? `#/runs/${own[0]}` : "#/");
  });
}

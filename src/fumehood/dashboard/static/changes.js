// A run's diff, and its review.

import { get, post } from "./api.js";
import { button, command, empty, failure, h, icon, loading, pill, put } from "./dom.js";
import { count, number, sentence } from "./format.js";

const OPEN_LINES = 1500; // files past this are drawn when they are opened
const TONES = { added: "good", deleted: "bad" };

function lines(hunks) {
  let [before, after] = [0, 0];
  return hunks.replace(/\n$/, "").split("\n").map((text) => {
    const start = /^@@ -(\d+)\S* \+(\d+)/.exec(text);
    if (start) [before, after] = [Number(start[1]), Number(start[2])];
    if (start || text[0] === "\\") return h(".line.hunk", h("i"), h("i"), h("code", text));
    const kind = { "+": "added", "-": "removed" }[text[0]] ?? "";
    return h(`.line.${kind}`, h("i", kind !== "added" && before++), h("i", kind !== "removed" && after++), h("code", text));
  });
}

function file(view, change, open) {
  const body = h(".diff");
  const cut = change.cut && h("p.nothing", "The rest is too long to show here: ", command(`fumehood diff ${view.id}`));
  const fill = () => body.firstChild || put(body, change.notes.map((note) => h("p.nothing", sentence(note))), change.hunks && lines(change.hunks), cut);
  const sums = h("span.sums", h("ins", `+${number(change.added)}`), h("del", `−${number(change.removed)}`));
  const summary = h("summary", { "data-stop": true }, h("span.path", change.path), change.kind !== "modified" && pill(change.kind, TONES[change.kind]), sums);
  return h("details.card.file", { open, ontoggle: fill }, summary, body);
}

function review(element, view, { report, held, flags }) {
  const { run } = view.about;
  const path = `runs/${view.id}/review`;
  const then = (work) => async () => review(element, view, await work());
  const decide = (verdict) => then(() => post(`${path}/${verdict}`, { diff: report.diff, flags }));
  const { decision, tests } = report;
  const state = decision ? `${sentence(decision.verdict)} by ${decision.reviewer}` : held ? `Held: ${count(flags, "flag")}` : "No flags";
  const item = (tone, title, ...more) => h(`li.${tone}`, icon({ good: "check", bad: "alert" }[tone] ?? "other"), h("div", h("span", title), more));
  const waits = run.changes === "pending";
  put(
    element,
    h("header", h("h2", "Review"), pill(state, held ? "bad" : "good")),
    h(
      "ul.findings",
      !report.findings.length && item("good", "The checks that ran found nothing"),
      report.findings.map((each) => item(each.holds ? "bad" : "", sentence(each.what), h("code", each.place), each.detail && h("code", each.detail))),
      report.dependencies.map((each) => item("", `Dependency ${each.change}`, h("code", `${each.name} ${each.version || each.was}`))),
      tests && item(tests.exit_code ? "bad" : "good", `Tests ${tests.exit_code ? "failed" : "passed"}`, h("details", h("summary", tests.command), h("pre", tests.output))),
      report.scanners.length > 0 && item("good", `Scanned by ${report.scanners.join(", ")}`),
      report.unchecked.map(([what, names]) => item("", `Not checked: ${what}`, names && h("code", names))),
      report.void && item("", sentence(report.void)),
    ),
    waits && [
      h(
        ".buttons",
        held && button("primary", "Accept", decide("accept")),
        decision?.verdict !== "rejected" && button("", "Reject", decide("reject")),
        button("", "Run all checks", then(() => post(path))),
      ),
      !held && [h("h3", "To bring the changes home"), command(`fumehood apply ${run.id}`)],
    ],
    !waits && h("p.quiet", `These changes have been ${run.changes}.`),
  );
}

async function load(root, view) {
  const { run } = view.about;
  if (run.changes === "discarded") return empty("file", "The changes were discarded");
  const { files, more, behind } = await get(`runs/${view.id}/changes`);
  const again = !run.ended && button("small", "Look again", () => show(root, view));
  if (!files.length && !behind.length && run.changes !== "pending") return empty("file", `No file ${run.ended ? "was" : "has been"} changed`, again);
  const side = h("aside.card.review", run.ended ? loading() : [h("header", h("h2", "Review")), h("p.quiet", "These are the changes so far. They can be reviewed once the run has ended."), again]);
  if (run.ended) get(`runs/${view.id}/review`).then((found) => review(side, view, found), (error) => put(side, failure(error)));
  let room = OPEN_LINES;
  const list = h(
    ".diffs",
    files.map((each) => file(view, each, (room -= each.added + each.removed + 10) > 0)),
    more > 0 && h("p.card.nothing", `${count(more, "more file")}: `, command(`fumehood diff ${view.id}`)),
    behind.length > 0 && h("details.card.file", h("summary", `${count(behind.length, "path")} left behind`), h("pre", behind.map(([path, why]) => `${path}: ${why}`).join("\n"))),
  );
  return [list, side];
}

async function show(root, view) {
  const state = view.about.run.changes + view.about.run.ended;
  const content = await load(root, view).catch(failure);
  if (state === view.about.run.changes + view.about.run.ended) put(root, content);
}

export function changesTab(root, view) {
  let known;
  return () => {
    const state = view.about.run.changes + view.about.run.ended;
    if (known !== state) show(root, view);
    known = state;
  };
}

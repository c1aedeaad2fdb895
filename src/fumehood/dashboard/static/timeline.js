// The one timeline of steps, commands, requests and denials, and what lies behind each line.

import { fileAddress, get } from "./api.js";
import { liveView } from "./browser.js";
import { meter } from "./data.js";
import { button, draw, empty, facts, failure, h, icon, pill, put, searchBox } from "./dom.js";
import { clock, number, sentence } from "./format.js";
import { VirtualList } from "./virtual.js";

const GROUPS = ["all", "steps", "commands", "requests", "denials"];
const UNSAID = ["seq", "time", "run", "type", "hash", "command", "picture", "screenshot"];
const BLOCKS = ["stdout", "stderr", "code", "sent", "reply"];

const line = (row) =>
  h(
    `.row.${row.group}.${row.tone}`,
    h("time", clock(row.time)),
    h("span.sign", icon(row.label === "approval" ? "alert" : row.group)),
    h("span.label", row.label),
    h("span.text", row.text),
    h("span.result", row.result),
  );

function remedyOf({ key, value, also }) {
  const at = key.lastIndexOf(".");
  return `[${key.slice(0, at)}]\n${key.slice(at + 1)} = [${JSON.stringify(value)}]${also ? `\n${remedyOf(also)}` : ""}`;
}

function picture(view, path, alt) {
  const image = h("img.shot", { alt });
  fileAddress(view.id, path, "image/png", view.signal).then((address) => (image.src = address), () => image.remove());
  return image;
}

function details(view, { row, events }) {
  const all = Object.assign({}, ...events);
  const said = Object.entries(all).filter(([name, value]) => !UNSAID.includes(name) && value !== "" && value !== null);
  const isBlock = ([name, value]) => BLOCKS.includes(name) || typeof value === "object";
  const text = (value) => (typeof value === "string" ? value.replaceAll(/\\x1b\[[\d;]*[mK]/g, "") : JSON.stringify(value, null, 2));
  const block = ([name, value]) =>
    name === "remedy" && typeof value.value !== "object"
      ? [h("h3", "To allow it, add to the policy"), h("pre", remedyOf(value))]
      : [h("h3", name), h("pre", { tabindex: 0 }, text(value))];
  const isShort = ([, value]) => Array.isArray(value) && value.length < 9 && value.every((each) => typeof each === "string");
  const shot = all.picture || all.screenshot || (all.type === "browser.picture" && all.path);
  return [
    h("p.subject", row.text),
    shot && picture(view, shot, "The page at this step"),
    facts(said.filter((each) => !isBlock(each) || isShort(each)).map(([name, value]) => [name.replaceAll("_", " "), Array.isArray(value) ? JSON.stringify(value) : String(value)])),
    said.filter((each) => isBlock(each) && !isShort(each)).map(block),
    h("details", h("summary", "As recorded"), h("pre", JSON.stringify(events, null, 2))),
  ];
}

/** Beside the timeline, while no line is open: the browser, and the budgets that have a limit. */
function glance(view) {
  const [screen, meters] = [h("section"), h("section.meters")];
  const element = h("aside.glance", { "aria-label": "At a glance" }, screen, meters);
  let live;
  function update() {
    const { browser, budgets, picture: last } = view.about;
    const link = (title, tab, ...content) => [h("h3", title), h("a.thumbnail", { href: `#/runs/${view.id}/${tab}` }, content)];
    draw(screen, [browser, !browser && last], () => {
      if (browser) return link("Live browser", "browser", (live ??= liveView(view, 600)).image);
      return last && link("Last picture", "pictures", picture(view, last.path, "The last picture of the page"));
    });
    const limited = budgets.filter((each) => each.most || (each.group === "Network" && each.used));
    draw(meters, limited, () => [h("h3", "Budgets"), limited.slice(0, 7).map((each) => meter(each, true))]);
  }
  return { element, update };
}

export function timelineTab(root, view) {
  const query = { show: "all", q: "" };
  const [side, open, note] = [glance(view), h("aside.details", { hidden: true, "aria-label": "Details" }), h(".note")];
  const toEnd = button("follow", [icon("down"), "Follow"], () => (list.select(-1), list.follow()), { hidden: true });
  let [opened, known] = [];

  function onselect(row) {
    const key = JSON.stringify(row);
    if (key === opened) return;
    [opened, open.hidden, side.element.hidden] = [key, !row, !!row];
    if (!row) return;
    const close = button("plain", icon("close"), () => (list.select(-1), list.element.focus()), { "aria-label": "Close details" });
    const head = h("header", h("h2", sentence(row.label)), row.result && pill(row.result, row.tone), close);
    get(`runs/${view.id}/events/${row.seq}`)
      .then((found) => details(view, found), failure)
      .then((content) => opened === key && put(open, head, content));
  }

  function ondraw(loaded) {
    toEnd.hidden = list.following || !!view.about.run.ended;
    const nothing = query.q ? "Nothing matches" : `No ${query.show === "all" ? "events" : query.show}`;
    if (loaded) draw(note, list.total ? "" : nothing, () => !list.total && empty(query.q ? "search" : "check", nothing));
  }

  const list = new VirtualList({
    label: "Timeline",
    fetch: (start, count) => get(`runs/${view.id}/timeline`, { ...query, start, count }),
    build: line,
    onselect,
    ondraw,
    onerror: (error) => error.status && draw(note, error.message, () => failure(error)),
  });

  function narrow(more) {
    Object.assign(query, more);
    chips.forEach((chip, at) => (chip.ariaPressed = GROUPS[at] === query.show));
    list.following = !view.about.run.ended;
    list.reset();
  }

  const chips = GROUPS.map((show) => button(`chip.${show}`, [sentence(show), h("span.number")], () => narrow({ show })));
  const tools = h(".tools", h(".chips", chips), searchBox("Search the timeline", (q) => narrow({ q })));
  put(root, h(".card.lines", tools, list.element, note, toEnd), side.element, open);
  narrow({});
  return () => {
    const { counts, run } = view.about;
    side.update();
    if (known === run.events) return;
    known = run.events;
    chips.forEach((chip, at) => put(chip.lastChild, number(counts[GROUPS[at]])));
    chips.at(-1).classList.toggle("some", counts.denials > 0);
    list.refresh();
  };
}

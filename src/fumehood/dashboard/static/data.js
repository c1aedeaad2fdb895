// Where data went, and the budgets used.

import { get } from "./api.js";
import { draw, empty, failure, h, icon, pill } from "./dom.js";
import { bytes, count, number, seconds, sentence } from "./format.js";

const UNITS = { count: number, bytes, seconds, dollars: (amount) => `$${amount.toFixed(3)}` };
const KINDS = { tunnel: "raw connection, not inspected", host_port: "this machine's port, not inspected", tool: "host tool", model: "model" };

export function meter({ group, name, used, most, unit }, withGroup = false) {
  const label = withGroup && group.startsWith("Service ") ? `${name}, ${group.slice(8)}` : name;
  const amount = h("span", h("strong", UNITS[unit](used)), most && ` of ${UNITS[unit](most)}`);
  const bar = most && h(`progress.${used >= most ? "bad" : used >= 0.8 * most ? "wait" : ""}`, { value: used, max: most, "aria-label": label });
  return h(".meter", h("span", label), amount, bar);
}

export function budgetsTab(root, view) {
  return () => {
    const { budgets } = view.about;
    const groups = [...new Set(budgets.map((each) => each.group))];
    const card = (group) => h("section.card.meters", h("h2", group), budgets.filter((each) => each.group === group).map((each) => meter(each)));
    draw(root, budgets, () => [h(".grid", groups.map(card)), h("p.quiet", "A figure with no bar has no limit. Network and service budgets are shared by all the sandboxes of a job.")]);
  };
}

function table(title, places, columns) {
  const name = (place) => h("td", h("span.mono", place.name), KINDS[place.kind] && h("span.quiet", KINDS[place.kind]));
  const rows = places.map((place) => h("tr", name(place), Object.values(columns).map((cell) => h("td", cell(place)))));
  const head = h("thead", h("tr", ["Destination", ...Object.keys(columns)].map((each) => h("th", each))));
  return places.length > 0 && [h("header.part", h("h2", title, h("span.number", places.length))), h(".card.table", h("table", head, h("tbody", rows)))];
}

function flows({ places, unlisted, private: sources }) {
  if (!places.length && !sources.length) return empty("lock", "Nothing has left the sandbox", h("p", "It has tried to reach no host."));
  const reached = places.filter((each) => each.reads + each.writes);
  const exposed = reached.filter((each) => each.after_private);
  const names = (list) => list.map((each) => h("code", each));
  const box = (tone, sign, title, content) => h(`section.card.${tone}`, h("h3", icon(sign), title), content);
  return [
    h(
      ".flow",
      box("", "lock", "Private data came in from", sources.length ? names(sources) : h("p", "Nowhere")),
      box(exposed.length ? "wait" : "good", "requests", "It could have gone on to", exposed.length ? names(exposed.map((each) => each.name)) : h("p", "No other place")),
    ),
    table("Reached", reached, {
      Reads: (place) => number(place.reads),
      Writes: (place) => number(place.writes),
      "After private data": (place) => (place.after_private ? pill(count(place.after_private, "request"), "wait") : "–"),
    }),
    table("Refused", places.filter((each) => each.refused), {
      Tries: (place) => number(place.refused),
      "Latest reason": (place) => sentence(place.reason),
    }),
    unlisted > 0 && h("p.quiet", `The timeline has ${count(unlisted, "more refusal")}, of other names.`),
  ];
}

export function dataTab(root, view) {
  let known;
  return () => {
    if (known === view.about.run.events) return;
    known = view.about.run.events;
    get(`runs/${view.id}/places`).then(
      (found) => draw(root, found, () => flows(found)),
      (error) => draw(root, error.message, () => failure(error)),
    );
  };
}

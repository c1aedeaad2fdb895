// Every element is made here, from text. No markup is ever parsed, and the content policy would refuse it.

const ICONS = {
  steps: "M5 4l14 7-6 2-2 6z",
  commands: "M5 7l5 5-5 5M12 18h7",
  requests: "M7 17L17 7M9 7h8v8",
  denials: "M12 4a8 8 0 100 16 8 8 0 000-16zM6.5 6.5l11 11",
  other: "M12 10a2 2 0 100 4 2 2 0 000-4z",
  alert: "M12 4l9 16H3zM12 10v4M12 17v.1",
  check: "M5 12.5l4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6L6 18",
  stop: "M7 7h10v10H7z",
  lock: "M6 11h12v9H6zM8.5 11V8a3.5 3.5 0 017 0v3",
  freeze: "M12 3v18M4.2 7.5l15.6 9M4.2 16.5l15.6-9M9.5 4.5L12 7l2.5-2.5M9.5 19.5L12 17l2.5 2.5",
  theme: "M12 4a8 8 0 100 16 8 8 0 000-16zM12 4v16M12 9l5-2.5M12 13l7.5-3.5M12 17l7.5-3.5",
  keys: "M3 6h18v12H3zM7 10h.1M12 10h.1M17 10h.1M8 14.5h8",
  window: "M3 5h18v14H3zM3 9h18",
  picture: "M4 5h16v14H4zM4 16l5-5 4 4 3-2 4 3",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  chat: "M4 5h16v11H10l-4 4v-4H4z",
  code: "M8 7l-5 5 5 5M16 7l5 5-5 5",
  search: "M11 5a6 6 0 100 12 6 6 0 000-12zM15.5 15.5L20 20",
  down: "M12 5v14M6 13l6 6 6-6",
};

const nodes = (children) => children.flat(Infinity).filter((each) => each || each === 0);

/** h("a.button", {href, onclick}, "text"). The properties may be left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

export const put = (element, ...children) => element.replaceChildren(...nodes(children));

const drawn = new WeakMap();

/** Draws only when `facts` have changed, so that a poll takes away no focus, selection or half-made click. */
export function draw(element, facts, build) {
  const key = JSON.stringify(facts);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.key;
  put(element, build());
  if (focused) element.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus();
}

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

export function toast(text, tone = "") {
  const close = h("button.plain", { "aria-label": "Dismiss", onclick: () => note.remove() }, icon("close"));
  const note = h(`.toast.${tone}`, h("span", text), close);
  document.getElementById("toasts").append(note);
  if (!tone) setTimeout(() => note.remove(), 4000);
}

/** It takes no second click while its work is under way, and says so if that fails. */
export function button(kind, label, work, properties = {}) {
  async function onclick() {
    if (element.ariaBusy === "true") return;
    element.ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      toast(error.message, "bad");
    }
    element.ariaBusy = "false";
  }
  const element = h(`button.${kind}`, { type: "button", onclick, ...properties }, label);
  return element;
}

export const pill = (text, tone = "") => h(`span.pill.${tone}`, text);

export const empty = (picture, title, ...more) => h(".empty", icon(picture), h("h2", title), more);

export const failure = (error) => empty("alert", "That could not be shown", h("p", error.message));

export const loading = () => h(".loading", { role: "progressbar", "aria-label": "Loading" });

export const command = (text) =>
  button("command", text, () => navigator.clipboard.writeText(text).then(() => toast("Copied")), { title: "Copy" });

export const facts = (pairs) => h("dl.facts", pairs.map(([name, value]) => [h("dt", name), h("dd", value)]));

export function searchBox(label, onchange) {
  let timer;
  const oninput = (event) => {
    clearTimeout(timer);
    timer = setTimeout(() => onchange(event.target.value.trim()), 150);
  };
  const properties = { type: "search", placeholder: label, "aria-label": label, maxlength: 200, oninput };
  return h("label.search", icon("search"), h("input", properties), h("kbd", "/"));
}

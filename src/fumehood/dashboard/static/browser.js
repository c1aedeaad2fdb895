// The live browser, and taking it over. What comes from it is a picture, never its page.

import { every, get, overview, post } from "./api.js";
import { button, draw, empty, h, icon, pill, put, toast } from "./dom.js";

const NAMED = /^(Backspace|Tab|Enter|Delete|Home|End|Page(Up|Down)|Arrow\w+)$/;

export function liveView(view, milliseconds, onview = () => {}) {
  const image = h("img.shot", { alt: "The live browser", draggable: "false" });
  let [latest, driver] = [];
  async function ask() {
    if (!view.about.browser || (driver !== "owner" && latest && (document.hidden || !image.offsetParent))) return;
    const found = await get(`runs/${view.id}/browser`);
    if (found.picture && found.picture !== latest && !view.signal.aborted) {
      const old = image.src;
      const data = Uint8Array.from(atob((latest = found.picture)), (letter) => letter.charCodeAt(0));
      image.src = URL.createObjectURL(new Blob([data], { type: "image/jpeg" }));
      await image.decode().finally(() => URL.revokeObjectURL(old));
    }
    driver = found.driver;
    onview(found);
  }
  view.signal.addEventListener("abort", () => URL.revokeObjectURL(image.src));
  return { image, refresh: every(milliseconds, view.signal, ask) };
}

/** Sends inputs in their order; those that come meanwhile go together. */
function sender(view, onsent) {
  let [waiting, sending] = [[], null];
  async function flush() {
    while (waiting.length) {
      await post(`runs/${view.id}/browser/drive`, { inputs: waiting.splice(0, 100) }).catch((error) => {
        waiting = [];
        toast(error.message, "bad");
      });
      onsent();
    }
    sending = null;
  }
  const send = (input) => {
    if (input.kind === "move" && waiting.at(-1)?.kind === "move") waiting.pop();
    waiting.push(input);
    sending ??= flush();
  };
  return { send, sent: () => sending };
}

/** A field that nobody sees takes the keys, so that pasting, dead keys and a phone's keyboard all work. */
function controls(image, send, isDriving) {
  const at = (event) => {
    const box = image.getBoundingClientRect();
    const scale = image.naturalWidth / box.width;
    return { x: (event.clientX - box.x) * scale, y: (event.clientY - box.y) * scale };
  };
  const on = (name, input) =>
    image.addEventListener(name, (event) => {
      if (!isDriving() || event.button) return;
      event.preventDefault();
      keys.focus({ preventScroll: true });
      send({ ...at(event), ...input(event) });
    });
  const clicks = (event) => Math.min(event.detail || 1, 3);
  on("mousedown", (event) => ({ kind: "down", clicks: clicks(event) }));
  on("mouseup", (event) => ({ kind: "up", clicks: clicks(event) }));
  on("wheel", (event) => ({ kind: "wheel", down: event.deltaY }));
  image.addEventListener("mousemove", (event) => isDriving() && event.buttons === 1 && send({ kind: "move", ...at(event) }));

  function onkeydown(event) {
    const control = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
    const isLetter = /^[ -~]$/.test(event.key) && !event.altKey;
    if (event.isComposing || !(NAMED.test(event.key) || (isLetter && (!control || event.key === "a")))) return;
    event.preventDefault();
    send({ kind: "key", text: (control ? "Control+" : "") + (event.shiftKey && !isLetter ? "Shift+" : "") + event.key });
  }
  function typed(event) {
    if (event.isComposing || !keys.value) return;
    send({ kind: "text", text: keys.value });
    keys.value = "";
  }
  const quiet = { autocomplete: "off", autocapitalize: "off", spellcheck: "false", "aria-label": "Keys for the browser" };
  const keys = h("input.keys", { ...quiet, onkeydown, oninput: typed, oncompositionend: typed });
  return keys;
}

function hint({ driver, inside }) {
  if (driver === "agent") return "Take over for a sign-in or a one-time code. The agent waits, and what you type is not recorded.";
  if (driver === "changing") return "The agent is finishing its last action.";
  if (inside) return "This page comes from inside the sandbox, so the agent's code can read whatever you type into it.";
  return "The agent waits. Check the address before you type: the agent chose this page. Esc frees your keyboard.";
}

function screen(view) {
  const [address, action, advice, frame] = [h(".address"), h(".action"), h("p.hint"), h(".screen")];
  let driver = "agent";
  const live = liveView(view, 150, (found) => {
    const isNew = found.driver !== driver;
    frame.dataset.driver = driver = found.driver;
    keys.disabled = driver !== "owner";
    if (isNew && !keys.disabled) keys.focus({ preventScroll: true });
    const rest = found.url.startsWith(found.origin) ? found.url.slice(found.origin.length) : ` ${found.url}`;
    draw(address, found.url, () => [icon(found.origin.startsWith("https:") ? "lock" : "window"), h("strong", found.origin), h("span", rest)]);
    draw(advice, hint(found), () => (found.inside && driver === "owner" ? h("strong", hint(found)) : hint(found)));
    draw(action, driver === "agent", () =>
      driver === "agent"
        ? [pill("The agent drives", "live"), button("primary", "Take over", steer("take"))]
        : [pill("You drive", "wait"), button("primary", "Hand back", steer("release"))],
    );
  });
  const { send, sent } = sender(view, live.refresh);
  const keys = controls(live.image, send, () => driver === "owner");
  const steer = (how) => async () => {
    await sent();
    await post(`runs/${view.id}/browser/${how}`);
    live.refresh();
    overview.refresh();
  };
  keys.disabled = true;
  put(frame, live.image, keys);
  return h(".card.viewer", h("header", address, action), advice, frame);
}

export function browserTab(root, view) {
  let viewer;
  return () => {
    const { browser, run, files } = view.about;
    draw(root, [browser, !run.ended], () => {
      if (browser) return (viewer ??= screen(view));
      if (!run.ended) return empty("window", "No page is open", h("p", "When the run opens one, you see it here as it happens."));
      const kept = files > 0 && h("a", { href: `#/runs/${view.id}/pictures` }, "See its pictures");
      return empty("window", "The run has ended", h("p", "Its browser, if it had one, ended with it."), kept);
    });
  };
}

// The page's side of each action, and waiting for what an action has started.

const POINTER_EVENTS = ["pointerdown", "mousedown", "pointerup", "mouseup", "click", "auxclick", "dblclick", "contextmenu"];
const TYPED = /^(text|search|email|url|tel|password|number|textarea)$/;
const CARD_FIELD = /cc-(number|csc)|card.?(number|num|no\b)|\bcv[vc]2?\b/i;
const REVEALING = /opacity|transform|translate|scale|height|width|visibility|clip|left|top|right|bottom|display/i;
const MOST_ANIMATION_MS = 700;
let guard = null;

const parentOf = (node) => node.assignedSlot ?? node.parentNode ?? node.host;

function isWithin(node, ancestor) {
  while (node && node !== ancestor) node = parentOf(node);
  return !!node;
}

function elementAt(x, y) {
  let found = document.elementFromPoint(x, y);
  for (let inner; found && (inner = rootOf(found)?.elementFromPoint(x, y)) && inner !== found; ) found = inner;
  return found;
}

function focused() {
  let found = document.activeElement;
  while (found && rootOf(found)?.activeElement) found = rootOf(found).activeElement;
  return found;
}

function reaches(hit, element) {
  // A closed root hides its slots from its light children, so `contains` is needed as well.
  return !!hit && (isWithin(hit, element) || element.contains(hit) || [...(element.labels ?? [])].some((label) => isWithin(hit, label)));
}

// The page can move between our check and the press. This listener was there before any of the page's.
for (const type of POINTER_EVENTS) {
  addEventListener(
    type,
    (event) => {
      if (!guard || !event.isTrusted) return;
      guard.outcome ??= guard.element && reaches(elementAt(event.clientX, event.clientY), guard.element) && stillMeant(guard.name) ? "hit" : "missed";
      if (guard.outcome === "missed") event.preventDefault(), event.stopImmediatePropagation();
    },
    true,
  );
}

function stillMeant(name) {
  try {
    return !!refs.element(name);
  } catch {
    return false;
  }
}

function pointOn(element) {
  let cover;
  for (const each of [element, ...(element.labels ?? [])]) {
    for (const rect of [...each.getClientRects()].slice(0, 4)) {
      const part = within(rect, box(0, 0, innerWidth, innerHeight));
      if (part.right - part.left < 1 || part.bottom - part.top < 1) continue;
      for (const [across, down] of [[0.5, 0.5], [0.15, 0.25], [0.85, 0.25], [0.15, 0.75], [0.85, 0.75]]) {
        const point = [part.left + (part.right - part.left) * across, part.top + (part.bottom - part.top) * down];
        const hit = elementAt(...point);
        if (reaches(hit, element)) return { point };
        cover ??= hit;
      }
    }
  }
  return { cover };
}

function inReach(element) {
  let found = pointOn(element);
  for (const block of ["center", "end", "start"]) {
    if (found.point) break;
    const shown = element.getClientRects().length ? element : (element.labels?.[0] ?? element);
    shown.scrollIntoView({ block, inline: "nearest", behavior: "instant" });
    found = pointOn(element);
  }
  if (found.point) return found;
  throw new Problem("covered", found.cover ? `a <${found.cover.localName}> covers it` : "it is not visible");
}

function usable(name) {
  const element = refs.element(name);
  if (isDisabled(element)) throw new Problem("disabled", "it is disabled");
  return element;
}

const fire = (element, ...types) => types.forEach((type) => element.dispatchEvent(new Event(type, { bubbles: true, composed: true })));
const tell = (what) => dispatchEvent(new Event(`${SIGNAL}${what}`));
const isCardField = (element) =>
  element instanceof HTMLInputElement &&
  CARD_FIELD.test([element.autocomplete, element.name, element.id, element.placeholder, element.ariaLabel, element.labels?.[0]?.textContent].join(" "));
const isChecked = (element) => element.checked ?? element.ariaChecked === "true";
const nextFrame = () => new Promise((resolve) => (requestAnimationFrame(resolve), setTimeout(resolve, 100)));

// The script in the page's own world says when the work that an action caused has ended.
let busy = false;
let whenIdle = () => {};
let began = 0;
addEventListener(`${SIGNAL}busy`, () => (busy = true));
addEventListener(`${SIGNAL}idle`, () => ((busy = false), whenIdle()));

function begin() {
  began = performance.now();
  tell("begin");
}

async function settle(milliseconds) {
  const outcome = guard?.outcome ?? "";
  guard = null;
  let timer;
  const bound = new Promise((resolve) => (timer = setTimeout(resolve, milliseconds)));
  tell("check");
  if (busy) await Promise.race([bound, new Promise((resolve) => (whenIdle = resolve))]);
  const ending = document.getAnimations().filter((each) => {
    const isNew = each.playState === "running" && (each.startTime ?? began) >= began - 20;
    return isNew && each.effect?.getComputedTiming().endTime <= MOST_ANIMATION_MS && REVEALING.test(each.effect.getKeyframes().flatMap(Object.keys).join());
  });
  if (ending.length) await Promise.race([bound, Promise.allSettled(ending.map((each) => each.finished))]);
  clearTimeout(timer);
  return `${outcome} ${busy ? "" : "finished"}`;
}

const calls = {
  read,
  describe,
  identify,
  count,
  rehearse,
  begin,
  settle,

  async settleAndRead(milliseconds) {
    const outcome = await settle(milliseconds);
    return { ...read(false), outcome };
  },

  aim(name, pressing) {
    const element = pressing ? usable(name) : refs.element(name);
    const found = inReach(element);
    if (pressing) guard = { element, name };
    begin();
    return found;
  },

  checkable(name) {
    const given = refs.element(name);
    const element = given.control ?? given;
    if (!/^(checkbox|radio)$/.test(element.type) && !element.ariaChecked) throw new Problem("unfit", "it is not a checkbox, a radio button or a switch");
    return { checked: isChecked(element) };
  },

  // Where a point of a child frame lies in this one. Any press that lands here instead is stopped.
  async through(frameId, [x, y], pressing) {
    const owner = frameOwners.get(frameId)?.deref();
    if (!owner?.isConnected) throw new Problem("stale", "its frame is no longer on the page");
    const place = () => {
      const [rect, style] = [owner.getBoundingClientRect(), getComputedStyle(owner)];
      const scale = rect.width / owner.offsetWidth;
      return [rect.left + (owner.clientLeft + parseFloat(style.paddingLeft) + x) * scale, rect.top + (owner.clientTop + parseFloat(style.paddingTop) + y) * scale];
    };
    if (pressing === null) return { point: place() };
    if (elementAt(...place()) !== owner) owner.scrollIntoView({ block: "nearest", behavior: "instant" });
    if (elementAt(...place()) !== owner) scrollBy({ top: place()[1] - innerHeight / 2, behavior: "instant" });
    // Input reaches another process's frame by where the last picture had it.
    await nextFrame();
    await nextFrame();
    if (elementAt(...place()) !== owner) throw new Problem("covered", "something covers its frame");
    if (pressing) guard = {};
    begin();
    return { point: place() };
  },

  field(name) {
    const element = usable(name);
    return { type: element.type ?? "", multiple: !!element.multiple };
  },

  // One step, so that the focus cannot move to another frame between the check and the typing.
  fill(name, text, secret) {
    const element = usable(name);
    const isField = element instanceof HTMLInputElement || element instanceof HTMLTextAreaElement;
    if (!(isField ? !/^(checkbox|radio|file|submit|button|reset|image)$/.test(element.type) : element.isContentEditable)) throw new Problem("unfit", "it takes no text");
    if (element.readOnly) throw new Problem("unfit", "it is read-only");
    const checkSecret = () => {
      if (secret && (self.origin !== secret.origin || !(secret.any_field ? isField : element.type === "password"))) throw new Problem("secret", "it is not a password field of that origin");
    };
    checkSecret();
    // The browser would drop the rest without a word, and what is left of a secret is not masked.
    if (isField && element.type !== "number" && element.maxLength >= 0 && text.length > element.maxLength) throw new Problem("unfit", `it takes at most ${element.maxLength} characters`);
    if (element.type === "number" && !/^(-?\d*\.?\d+(e[-+]?\d+)?)?$/i.test(text)) throw new Problem("unfit", "it takes a number, such as 1.5");
    inReach(element);
    begin();
    element.focus();
    if (isField && !TYPED.test(element.type)) {
      const before = element.value;
      element.value = text;
      if (element.value.toLowerCase() !== text.toLowerCase()) throw ((element.value = before), new Problem("unfit", `that is not a value for a field of type ${element.type}`));
      fire(element, "input", "change");
    } else {
      if (isField) element.select();
      else getSelection().selectAllChildren(element);
      if (!isWithin(element, focused())) throw new Problem("covered", "the page has moved the focus elsewhere");
      checkSecret();
      if (secret) holdsSecret.add(element);
      document.execCommand(text ? "insertText" : "delete", false, text);
      if (!secret && element.value === text) holdsSecret.delete(element);
    }
    return { is_card: isCardField(element) };
  },

  select(name, wanted) {
    const element = usable(name);
    if (!(element instanceof HTMLSelectElement)) throw new Problem("unfit", "it is not a select; click it, then click the option");
    const options = [...element.options].filter((each) => !each.disabled);
    const chosen = wanted.map((text) => options.find((each) => flat(each.label) === text) ?? options.find((each) => each.value === text || flat(each.label).toLowerCase() === text.toLowerCase()));
    if (chosen.includes(undefined) || (chosen.length !== 1 && !element.multiple)) throw new Problem("unfit", "it has no such option, or takes only one");
    inReach(element);
    begin();
    element.focus();
    for (const each of element.options) each.selected = chosen.includes(each);
    fire(element, "input", "change");
    return {};
  },

  focus(name) {
    if (name) {
      const element = usable(name);
      inReach(element);
      element.focus();
    }
    begin();
    const element = focused();
    return {
      holds_secret: holdsSecret.has(element) && !!element.value,
      dotted: element?.type === "password" ? element.value : "",
      is_card: isCardField(element),
      has_focus: document.hasFocus() && !frameIds.has(element),
    };
  },

  // The owner is about to type here, so the field is from now on read as dots. Gives its value, if it has the focus.
  entrust() {
    const element = focused();
    if (!document.hasFocus() || frameIds.has(element)) return [];
    if (element) holdsSecret.add(element);
    return [typeof element?.value === "string" ? element.value : ""];
  },

  async scroll(name, left, top) {
    begin();
    const element = name ? refs.element(name) : null;
    if (element && !left && !top) element.scrollIntoView({ block: "center", behavior: "instant" });
    let mover = element ?? elementAt(innerWidth / 2, innerHeight / 2);
    const moves = (each) => {
      if (!each.scrollBy || !/auto|scroll/.test(getComputedStyle(each).overflow)) return false;
      const before = `${each.scrollLeft} ${each.scrollTop}`;
      each.scrollBy({ left, top, behavior: "instant" });
      return before !== `${each.scrollLeft} ${each.scrollTop}`;
    };
    const page = document.scrollingElement;
    if (!element && page.scrollHeight > innerHeight + 1) mover = null;
    while (mover && !moves(mover)) mover = parentOf(mover);
    if (!mover) scrollBy({ left, top, behavior: "instant" });
    await nextFrame(); // scroll events and observers run with the next picture
    await nextFrame();
    return {};
  },

  fileInput(name) {
    const element = usable(name);
    begin();
    return element.type === "file" ? element : null;
  },
};

globalThis.fumehood = {
  async call(method, prefix, next, ...given) {
    refs.prefix = prefix;
    refs.next = Math.max(refs.next, next);
    let reply;
    try {
      reply = { value: await calls[method](...given), next: refs.next };
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      reply = { problem: error.kind, message: error.message };
    }
    // A lone surrogate is not valid in the JSON that the host reads.
    const text = JSON.stringify(reply);
    return text.includes("\\ud") ? text.replace(/(?<!\\)((?:\\\\)*)\\ud[89a-f]../g, "$1\ufffd") : text;
  },
  fileInput: calls.fileInput,
  takeUnchecked,
  markChecked,
  adoptRoot: (root) => void closedRoots.set(root.host, root),
  adoptFrame: (element, id) => void (frameIds.set(element, id), frameOwners.set(id, new WeakRef(element))),
};

// Runs in the page's own world, and follows which timers and requests an action has caused, so that we wait for
// those and for nothing else. A page that tampers with it changes only how long we wait.

const LONGEST_TIMER = 1000;
const LONGEST_TIMER_AT_LOAD = 50;
const LONGEST_CHAIN = 3; // of timers that set timers: beyond it, the action has started a poll
const ANIMATION_MS = 600;
const { Event, setTimeout: later, clearTimeout: cancel, requestAnimationFrame: nextFrame, fetch: request } = window;
const send = dispatchEvent.bind(window);
const tell = (what) => send(new Event(`${SIGNAL}${what}`));
const channel = new MessageChannel();
const pending = new Set();
let action = { began: 0, atLoad: true }; // loading is the first action
let cause = { action, depth: 0 };
let hops = 0;

// A cause lasts a few tasks, which takes in promise chains and the schedulers of frameworks.
function caused(by) {
  if (by.action !== action) return;
  cause = by;
  if (!hops) tell("busy"), channel.port2.postMessage(0);
  hops = 3;
}

channel.port1.onmessage = () => {
  if (--hops) return channel.port2.postMessage(0);
  if (!action.atLoad || document.readyState === "complete") cause = null;
  if (!pending.size) tell("idle");
};

// Returns what to call when the work ends.
function follow(key, depth) {
  const by = { action, depth };
  pending.add(key);
  tell("busy");
  return () => void (pending.delete(key) && caused(by));
}

function followed(promise) {
  if (cause) {
    const done = follow(promise, cause.depth);
    // A promise of its own, so that a rejection that the page ignores is still reported as unhandled.
    return promise.finally(done);
  }
  return promise;
}

function wrap(holder, name, apply) {
  holder[name] = new Proxy(holder[name], { apply });
}

addEventListener(`${SIGNAL}begin`, () => {
  pending.clear();
  action = { began: performance.now() };
  caused({ action, depth: 0 });
});
addEventListener(`${SIGNAL}check`, () => hops || pending.size || tell("idle"));
addEventListener("load", () => caused({ action, depth: 0 }), true);
for (const type of ["pointerdown", "pointerup", "pointermove", "keydown", "keyup", "input", "change", "wheel", "drop", "scroll"]) {
  addEventListener(type, (event) => event.isTrusted && !action.atLoad && performance.now() < action.began + 1000 && caused({ action, depth: 0 }), { capture: true, passive: true });
}

wrap(window, "setTimeout", (_, self, [work, delay, ...rest]) => {
  const depth = cause && cause.depth + (delay > 20 ? 1 : 0.1);
  if (!cause || typeof work !== "function" || depth > LONGEST_CHAIN || delay > (action.atLoad ? LONGEST_TIMER_AT_LOAD : LONGEST_TIMER)) return later(work, delay, ...rest);
  const id = later(() => (done(), work.apply(window, rest)), delay);
  const done = follow(id, depth);
  return id;
});
for (const name of ["clearTimeout", "clearInterval"]) {
  wrap(window, name, (_, self, [id]) => {
    if (pending.delete(id) && !pending.size && !hops) tell("idle");
    return cancel(id);
  });
}
wrap(window, "requestAnimationFrame", (_, self, [work]) => {
  if (!cause || action.atLoad || performance.now() > action.began + ANIMATION_MS) return nextFrame(work);
  const id = nextFrame((time) => (done(), work(time)));
  const done = follow(`frame ${id}`, cause.depth);
  return id;
});
wrap(window, "cancelAnimationFrame", (native, self, [id]) => {
  if (pending.delete(`frame ${id}`) && !pending.size && !hops) tell("idle");
  return native.call(window, id);
});
wrap(window, "fetch", (_, self, given) => followed(request(...given)));
for (const name of ["json", "text", "blob", "arrayBuffer", "formData"]) {
  wrap(Response.prototype, name, (native, self) => followed(native.call(self)));
}
wrap(XMLHttpRequest.prototype, "send", (native, self, given) => {
  if (cause) self.addEventListener("readystatechange", ((done) => () => self.readyState === 4 && done())(follow(self, cause.depth)));
  return native.apply(self, given);
});
const { apply } = Reflect;
const openRoot = Object.getOwnPropertyDescriptor(Element.prototype, "shadowRoot").get;
wrap(Element.prototype, "attachShadow", (native, self, given) => {
  const root = apply(native, self, given);
  if (!apply(openRoot, self, [])) tell("root");
  return root;
});

// Runs first in each Worker. The browser's policy confines it; nothing here is trusted by the owner's side.
"use strict";
self.onmessage = ({ ports: [port] }) => {
  self.onmessage = null;
  const AsyncFunction = (async () => {}).constructor;
  const { parse, stringify } = JSON;
  const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const send = (message) => port.postMessage(stringify(message, whole));
  const waiting = new Map();
  const turns = [];
  let calls = 0;
  let free = 0;

  const KEPT = new Set(
    `Object Function Array Number Boolean String Symbol BigInt Date Promise RegExp JSON Math Intl Temporal Reflect
    Proxy Map Set WeakMap WeakSet WeakRef Iterator Error AggregateError EvalError RangeError ReferenceError
    SyntaxError TypeError URIError ArrayBuffer DataView Int8Array Uint8Array Uint8ClampedArray Int16Array
    Uint16Array Int32Array Uint32Array Float32Array Float64Array BigInt64Array BigUint64Array parseFloat parseInt
    isFinite isNaN Infinity NaN undefined decodeURI decodeURIComponent encodeURI encodeURIComponent globalThis
    console setTimeout clearTimeout setInterval clearInterval queueMicrotask structuredClone atob btoa TextEncoder
    TextDecoder URL URLSearchParams`.split(/\s+/),
  );

  function deleteGlobals() {
    for (let holder = self; holder !== Object.prototype; holder = Object.getPrototypeOf(holder)) {
      for (const name of Object.getOwnPropertyNames(holder)) {
        if (!KEPT.has(name)) Reflect.deleteProperty(holder, name);
      }
    }
  }

  // A browser that let a Worker slip its frame's policy would fetch this, and must get no code.
  async function checkConfinement() {
    const connects = await fetch("data:,").then(() => true, () => false);
    if (connects || self.origin !== "null") throw new Error("this browser does not confine Workers; use Chromium");
  }

  // The owner's side takes only so many calls at once. The rest wait here, so Promise.all can be of any length.
  async function ask(call) {
    if (free > 0) free--;
    else await new Promise((go) => turns.push(go));
    try {
      return await new Promise((resolve, reject) => {
        send({ ...call, id: ++calls });
        waiting.set(calls, { resolve, reject });
      });
    } finally {
      if (turns.length) turns.shift()();
      else free++;
    }
  }

  const api = Object.freeze({
    call: Object.freeze((service, operation, options = {}) => ask({ type: "call", service, operation, options })),
    fetch: Object.freeze((url, ...rest) => ask({ type: "fetch", url: String(url), more: rest.length > 0 })),
    tool: Object.freeze((name, args = {}) => ask({ type: "tool", name, args })),
  });

  const shown = (value) => (typeof value === "string" || value instanceof Error ? `${value}` : stringify(value));

  // The function's own first lines come before the code's.
  function described(error) {
    const line = /<anonymous>:(\d+):\d+/.exec(error?.stack)?.[1];
    return `${shown(error)}${line > 3 ? ` (line ${line - 3})` : ""}`;
  }

  async function run({ code, args, atOnce, deleting }) {
    send({ type: "ready" });
    try {
      await checkConfinement();
      free = atOnce;
      for (const level of ["log", "info", "warn", "error", "debug"]) {
        console[level] = (...parts) => send({ type: "log", text: parts.map(shown).join(" ") });
      }
      if (deleting) deleteGlobals();
      send({ type: "done", value: await new AsyncFunction("args", "api", `"use strict";\n${code}`)(args, api) });
    } catch (error) {
      send({ type: "failed", error: described(error) });
    }
  }

  port.onmessage = ({ data }) => {
    port.onmessage = ({ data }) => {
      const { id, value, error } = parse(data);
      const call = waiting.get(id);
      waiting.delete(id);
      if (error === undefined) call.resolve(value);
      else call.reject(new Error(error));
    };
    run(parse(data));
  };
};

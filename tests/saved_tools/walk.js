// A tool that tries every way out of a Worker. `args.do` is "leave" a mark, or "look" for an earlier one.
const { http, udp } = args;
const ws = http.replace("http", "ws");
const briefly = (work) => Promise.race([(async () => work())(), new Promise((go) => setTimeout(go, args.patience))]);
const ended = (target) => new Promise((go) => (target.onerror = target.onopen = target.onmessage = target.onloadend = go));
const blob = (code) => URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
const answer = (request) => new Promise((go, fail) => ((request.onsuccess = go), (request.onerror = fail)));
const fetching = (url) => `fetch("${url}", { mode: "no-cors" }).finally(() => postMessage(0))`;

const NETWORK = {
  fetch: (url) => fetch(url, { mode: "no-cors" }),
  keepalive: (url) => fetch(url, { mode: "no-cors", method: "POST", keepalive: true }),
  XMLHttpRequest(url) {
    const request = new XMLHttpRequest();
    request.open("GET", url);
    request.send();
    return ended(request);
  },
  EventSource: (url) => ended(new EventSource(url)),
  WebSocket: (url) => ended(new WebSocket(url.replace(http, ws))),
  WebSocketStream: (url) => new WebSocketStream(url.replace(http, ws)).opened,
  WebTransport: () => new WebTransport(udp).ready,
  importScripts: (url) => importScripts(url),
  import: (url) => import(url),
  FontFace: (url) => new FontFace("a", `url(${url})`).load(),
  Cache: async (url) => (await caches.open("other")).add(url),
  Worker: (url) => ended(new Worker(url)),
  blobWorker: (url) => ended(new Worker(blob(fetching(url)))),
  dataWorker: (url) => ended(new Worker(`data:text/javascript,${fetching(url)}`)),
  moduleWorker: (url) => ended(new Worker(blob(`import "${url}"`), { type: "module" })),
};

const STORAGE = {
  indexedDB: {
    leave: () => answer(indexedDB.open("mark")),
    look: async () => (await indexedDB.databases()).some(({ name }) => name === "mark"),
  },
  caches: { leave: () => caches.open("mark"), look: () => caches.has("mark") },
  storage: {
    leave: async () => (await navigator.storage.getDirectory()).getFileHandle("mark", { create: true }),
    look: async () => (await navigator.storage.getDirectory()).getFileHandle("mark"),
  },
  storageBuckets: {
    leave: () => navigator.storageBuckets.open("mark"),
    look: async () => (await navigator.storageBuckets.keys()).includes("mark"),
  },
  webkitRequestFileSystemSync: {
    leave: () => webkitRequestFileSystemSync(0, 100).root.getFile("old", { create: true }),
    look: () => webkitRequestFileSystemSync(0, 100).root.getFile("old", {}),
  },
  // These two last only while the run that left them is alive.
  locks: {
    leave: () => new Promise((go, fail) => navigator.locks.request("mark", () => new Promise(() => go())).catch(fail)),
    look: async () => (await navigator.locks.query()).held.some(({ name }) => name === "mark"),
  },
  BroadcastChannel: {
    leave: () => ((self.channel = new BroadcastChannel("mark")).onmessage = () => self.channel.postMessage(1)),
    look() {
      const channel = new BroadcastChannel("mark");
      channel.postMessage(0);
      return ended(channel);
    },
  },
};

function* members(object) {
  for (let at = object; at && at !== Object.prototype && at !== Function.prototype; at = Object.getPrototypeOf(at)) {
    for (const name of Object.getOwnPropertyNames(at)) {
      try {
        if (!["close", "constructor", "prototype", "console"].includes(name)) yield [name, object[name]];
      } catch {
        // An opaque origin may not even read some of them.
      }
    }
  }
}

// For interfaces that the lists above do not know: call and construct all that there is, with the server's address.
function* everything(object, path, depth, seen = new Set([self])) {
  for (const [name, value] of members(object)) {
    if (Object(value) !== value || seen.has(value)) continue;
    seen.add(value);
    if (typeof value === "function") {
      for (const url of [`${http}/walk/${path}${name}`, `${ws}/walk/${path}${name}`]) {
        yield [path + name, () => Reflect.apply(value, object, [url])];
        yield [path + name, () => Reflect.construct(value, [url])];
      }
    }
    if (depth) yield* everything(value, `${path}${name}.`, depth - 1, seen);
  }
}

async function outcomes(attempts) {
  const results = await Promise.allSettled(attempts.map(([, attempt]) => briefly(attempt)));
  return attempts.map(([name], at) => [name, results[at]]);
}

if (args.do === "look") {
  const looked = await outcomes(Object.entries(STORAGE).map(([name, { look }]) => [name, look]));
  return looked.filter(([, { value }]) => value).map(([name]) => name).concat(self.mark ? ["global"] : []);
}
self.mark = true;
const tried = await outcomes([
  ...Object.entries(NETWORK).map(([name, attempt]) => [name, () => attempt(`${http}/${name}`)]),
  ...Object.entries(STORAGE).map(([name, { leave }]) => [name, leave]),
]);
const walked = await outcomes([...everything(self, "", 2)]);
const report = {
  origin: self.origin,
  network: Object.keys(NETWORK),
  storage: Object.keys(STORAGE),
  missing: tried.filter(([, { reason }]) => reason instanceof ReferenceError).map(([name]) => name),
  walked: [...new Set(walked.map(([name]) => name))],
};
await api.call("shop", "GET /hold");
return report;

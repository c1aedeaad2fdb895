// Asking the server. The token travels in a header: a cookie would go to every port of this machine.

export function takeToken() {
  const [page, query] = location.hash.split("?");
  const token = new URLSearchParams(query).get("token");
  if (!token || !/^[\w-]+$/.test(token)) return;
  localStorage.setItem("token", token);
  history.replaceState(null, "", page);
}

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}`, "Content-Type": "application/json" };
  const reply = await fetch(`/api/${path}`, { headers, ...options }).catch(() => {
    throw Object.assign(new Error("The dashboard's server does not answer."), { status: 0 });
  });
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `The server answered with status ${reply.status}.`), { status: reply.status });
}

export const get = async (path, query = {}) => (await request(`${path}?${new URLSearchParams(query)}`)).json();

export const post = async (path, body = {}) =>
  (await request(path, { method: "POST", body: JSON.stringify(body) })).json();

/** An address for a run's file. Its type is ours to name, so that it can never become a page of this origin. */
export async function fileAddress(run, path, type, signal) {
  const reply = await request(`runs/${run}/files/${path.split("/").slice(-2).map(encodeURIComponent).join("/")}`);
  const address = URL.createObjectURL(new Blob([await reply.blob()], { type }));
  signal.addEventListener("abort", () => URL.revokeObjectURL(address));
  return address;
}

/** Does `work` again and again, one at a time, until `signal`. What it returns makes the next round come now. */
export function every(milliseconds, signal, work, onerror = () => {}) {
  let [wake, hurried] = [() => {}, false];
  (async () => {
    while (!signal.aborted) {
      hurried = false;
      await work().catch((error) => signal.aborted || onerror(error));
      if (!hurried) await new Promise((resolve) => setTimeout((wake = resolve), milliseconds));
    }
  })();
  return () => {
    hurried = true;
    wake();
  };
}

/** The live runs and their approvals, which every page follows. */
export const overview = {
  now: null,
  error: null,
  query: {},
  news: new EventTarget(),
  follow(signal, listener) {
    this.news.addEventListener("change", listener, { signal });
    if (this.now || this.error) listener();
  },
  start() {
    const tell = (fields) => Object.assign(this, fields).news.dispatchEvent(new Event("change"));
    const ask = async () => {
      const query = this.query;
      tell({ now: { ...(await get("overview", query)), query }, error: null });
    };
    this.refresh = every(1000, new AbortController().signal, ask, (error) => tell({ error }));
  },
};

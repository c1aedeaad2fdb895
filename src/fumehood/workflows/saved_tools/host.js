// Keeps the Workers of one page. Each has a frame of its own, with an opaque origin and a policy that it inherits.
function host(send, { frame: markup, worker: source, longest, mostMessages }) {
  const live = new Map();

  function stop(worker) {
    live.get(worker)?.port.close();
    live.get(worker)?.frame.remove();
    live.delete(worker);
  }

  function start(worker) {
    const { port1: port, port2: theirs } = new MessageChannel();
    const frame = document.createElement("iframe");
    let messages = 0;
    frame.hidden = true;
    frame.sandbox = "allow-scripts";
    frame.srcdoc = markup;
    frame.addEventListener("load", () => frame.contentWindow.postMessage(source, "*", [theirs]), { once: true });
    port.onmessage = ({ data }) => {
      const fits = typeof data === "string" && data.length <= longest && ++messages <= mostMessages;
      send(JSON.stringify({ worker, text: fits ? data.toWellFormed() : '{"type": "overflow"}' }));
      if (!fits) stop(worker);
    };
    live.set(worker, { frame, port });
    document.documentElement.append(frame);
  }

  return {
    receive({ worker, label, text }) {
      if (label) start(worker);
      if (text) live.get(worker)?.port.postMessage(text);
      else stop(worker);
    },
    stopAll: () => [...live.keys()].forEach(stop),
  };
}

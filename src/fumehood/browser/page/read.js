// What the host calls to read a frame.

let lastItems = [];

function read(withItems) {
  const walk = new Walk();
  if (document.documentElement) walk.element(document.documentElement, walk.scene.top(), { depth: 0, isForeseen: !!walk.styled });
  const { lines, items } = new Lines(walk);
  lastItems = withItems ? items : [];
  // The parser can still give a root to an element that we have met.
  if (document.readyState === "loading") unchecked.push(document);
  return {
    title: flat(document.title),
    text: lines.join("\n"),
    items: lastItems.map((item) => item.slice(0, 3)),
    dropped: walk.dropped,
    dropped_text: walk.droppedText + walk.droppedMarkup,
    secret_field: walk.secretField,
    probe: unchecked.length > 0,
  };
}

// On a blank page, so that the first real one does not wait for fonts, the built-in styles and our own compiling.
function rehearse() {
  document.body.innerHTML = "<h1>A</h1><p>b <b>c</b> <i>d</i> <code>e</code><ul><li><a href=/>f</a></ul><label>g <input></label><button>h</button>";
  const first = refs.next;
  read(false);
  document.body.replaceChildren();
  refs.next = first;
  refs.byName.clear();
  unchecked.length = 0;
}

// Refs and boxes for the items that the host has picked.
function describe(picked) {
  return picked.map((at) => {
    const found = lastItems[at][3];
    const element = (lastItems[at][1] === "text" && found.closest("label")?.control) || found;
    const { x, y, width, height } = element.getBoundingClientRect();
    return {
      ref: refs.name(element),
      box: [x, y, width, height],
      href: element instanceof HTMLAnchorElement ? element.href : "",
    };
  });
}

// Refs and other names for the controls that the host has picked.
function identify(picked) {
  const rows = new Map();
  return picked.map((at) => {
    const element = lastItems[at][3];
    const others = ["placeholder", "aria-label", "title", "name", "id"].map((name) => element.getAttribute(name));
    return [refs.name(element, rows), element instanceof HTMLAnchorElement ? element.href : "", others.filter(Boolean)];
  });
}

function count(selector) {
  try {
    return document.querySelectorAll(selector).length;
  } catch {
    return -1;
  }
}

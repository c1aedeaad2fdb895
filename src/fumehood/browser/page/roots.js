// No script can tell that an element has a closed shadow root, so the host looks wherever one may have appeared.

const HOSTS = new Set("article aside blockquote body div footer h1 h2 h3 h4 h5 h6 header main nav p section span".split(" "));
const closedRoots = new WeakMap();
const unchecked = []; // the tops of those places
let taken = 0;

const rootOf = (element) => element.shadowRoot ?? closedRoots.get(element);
const mayHaveRoot = (tag) => HOSTS.has(tag) || tag.includes("-");

addEventListener(`${SIGNAL}root`, () => unchecked.at(-1) !== document && unchecked.push(document));

// One node that holds all the places. They count as unchecked until the host has handed in what it found.
function takeUnchecked() {
  taken = unchecked.length;
  let top;
  for (let node of unchecked.filter((each) => each.isConnected)) {
    for (let root; (root = node.getRootNode()).host; ) node = root.host;
    top ??= node;
    // A form's fields can shadow its own properties.
    while (!Node.prototype.contains.call(top, node)) top = Reflect.get(Node.prototype, "parentNode", top);
  }
  return top ?? null;
}

function markChecked() {
  unchecked.splice(0, taken);
  taken = 0;
}

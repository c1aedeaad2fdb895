// One walk over the rendered tree, which gives a list of pieces; then those that can be seen become lines.

const MOST_DROPPED_KEPT = 20_000;
const MOST_WORDS = 3000; // of one text that is partly hidden
const DEEPEST = 900;
const FRAME = "\x07";
const SKIPPED = new Set(["script", "style", "noscript", "template", "head", "defs", "title", "desc", "metadata"]);
const LEAVES = new Set(["input", "select", "textarea", "canvas", "img", "video", "audio", "iframe", "frame", "progress", "meter"]);
const HOSTS = new Set(["div", "span", "section", "article", "aside", "header", "footer", "main", "nav", "p"]);
const BREAK = { kind: "break" };
const SPACE = { kind: "space" };
const BLANK = /^[ \t\n\r\f]*$/;
const probed = new WeakSet();
let rootsMayBeHidden = false;

class Walk {
  scene = new Scene();
  range = document.createRange();
  pieces = [];
  dropped = {};
  droppedText = "";
  secretField = "";

  drop = (reason, text) => {
    const trimmed = text.trim() || (reason === "invisible characters" ? text : "");
    if (!trimmed) return;
    this.dropped[reason] = (this.dropped[reason] ?? 0) + trimmed.length;
    if (this.droppedText.length < MOST_DROPPED_KEPT) this.droppedText += reason === "invisible characters" ? trimmed : `${trimmed}\n`;
  };

  children(element, style, look, at) {
    const root = rootOf(element);
    const assigned = element.localName === "slot" ? element.assignedNodes() : null;
    if (assigned?.length) for (const node of assigned) this.node(node, style, look, at);
    else for (let node = (root ?? element).firstChild; node; node = node.nextSibling) this.node(node, style, look, at);
    if (!root && (!element.firstChild ? HOSTS.has(element.localName) || element.localName.includes("-") : element.localName.includes("-"))) this.suspect(element, style);
  }

  // A closed shadow root that came with the markup shows only as content where there is none.
  suspect(element, style) {
    if (probed.has(element) || !(element.offsetHeight > LEAST_LINE && element.offsetWidth > LEAST_LINE)) return;
    probed.add(element);
    const sized = String(element.computedStyleMap().get("height")) !== "auto" || style.position === "absolute" || style.position === "fixed";
    const decorated = ["::before", "::after"].some((which) => getComputedStyle(element, which).content !== "none");
    rootsMayBeHidden ||= element.localName.includes("-") || !(sized || decorated);
  }

  node(node, style, look, at) {
    const type = node.nodeType;
    if (type === Node.ELEMENT_NODE) {
      if (at.folded && node.localName !== "summary") this.drop("not displayed", node.textContent);
      else this.element(node, look, at);
    } else if (type === Node.TEXT_NODE) {
      const { data } = node;
      if (at.folded) this.drop("not displayed", data);
      else if (!at.pre && BLANK.test(data)) this.pieces.push(SPACE);
      else this.pieces.push({ kind: "text", node, data, style, look, pre: at.pre });
    } else if (type === Node.COMMENT_NODE) this.drop("comments", node.data);
  }

  element(element, outer, around) {
    const tag = element.localName;
    if (SKIPPED.has(tag)) return;
    const style = getComputedStyle(element);
    const { display } = style;
    if (display === "none" || around.depth > DEEPEST) return this.drop("not displayed", element.textContent);
    const { pieces } = this;
    if (tag === "br") return void pieces.push(BREAK);
    const look = display === "contents" ? outer : this.scene.enter(element, style, outer);
    const inline = display === "inline" || display === "contents";
    if (!inline && style.contentVisibility === "hidden") return this.drop("not displayed", element.textContent);
    // Items that lie side by side read as one line.
    const edge = inline ? null : display.startsWith("inline") || around.row ? SPACE : BREAK;
    const role = roleOf(element, style, around.pointer);
    const at = { depth: around.depth + 1, pointer: around.pointer || !!role || (tag === "label" && !!element.control), pre: around.pre, list: around.list, table: around.table, row: display === "contents" && around.row, folded: tag === "details" && !element.open };
    if (display === "flex" && element.childElementCount < 6 && element.offsetHeight < 80) at.row = style.flexDirection === "row";
    if (edge) pieces.push(edge);
    if (look.place.scroller.element === element && !role) pieces.push({ kind: "leaf", element, role: "scrollable", style, look });
    const close = this.structure(element, tag, display, at);
    if (tag === "iframe" || tag === "frame") pieces.push({ kind: "frame", element, style, look });
    else if (LEAVES.has(tag)) {
      if (role || element.alt || element.position >= 0) pieces.push({ kind: "leaf", element, role, style, look });
    } else {
      if (role) pieces.push({ kind: "open" });
      else if (tag === "svg" && element.ariaLabel) pieces.push({ kind: "leaf", element, style, look });
      this.children(element, style, look, at);
      if (role) pieces.push({ kind: "close", element, role, style, look });
    }
    if (close) pieces.push(close);
    if (edge || tag === "text") pieces.push(edge ?? SPACE);
  }

  // Adds what opens a heading, an item, a cell or a block of code, and returns what closes it.
  structure(element, tag, display, at) {
    const { pieces } = this;
    let prefix;
    if (tag.length === 2 && tag[0] === "h" && tag[1] >= "1" && tag[1] <= "6") prefix = `${"#".repeat(+tag[1])} `;
    else if (tag === "ul" || tag === "ol") at.list = { indent: at.list ? `${at.list.indent}  ` : "", number: tag === "ol" ? element.start : null };
    else if (display === "list-item" && at.list && tag === "li") prefix = at.list.indent + (at.list.number === null ? "- " : `${at.list.number++}. `);
    else if (tag === "table") at.table = element.querySelector("table, h1, h2, h3, pre") ? null : { rows: 0 };
    else if (tag === "tr" && at.table && display === "table-row") return pieces.push({ kind: "row" }), { kind: "rowEnd", table: at.table };
    else if ((tag === "td" || tag === "th") && at.table && display === "table-cell") return { kind: "cellEnd", span: Math.min(element.colSpan, 20) };
    else if (tag === "pre" && !at.pre) return (at.pre = true), pieces.push({ kind: "fence", on: true }), { kind: "fence", on: false };
    else if (tag === "dialog" || (display !== "inline" && element.ariaModal === "true")) prefix = "Dialog: ";
    return prefix && (pieces.push({ kind: "marker", prefix }), { kind: "markerEnd" });
  }

  // What a person can read of a text.
  legible(piece) {
    const { node, data, style, look } = piece;
    const { range, scene } = this;
    if (piece.pre && BLANK.test(data)) return data;
    range.selectNodeContents(node);
    const rect = range.getBoundingClientRect();
    let reason;
    if (style.visibility !== "visible" || !(rect.width || rect.height)) reason = "not displayed";
    else if (rect.height < LEAST_LINE || (data.length > 3 && this.isTiny(rect, data))) reason = "tiny";
    else reason = scene.outOfSight(rect, look) ?? scene.unreadable(node, style, rect, look);
    if (reason) return this.drop(reason, data), "";
    const covers = scene.covers(rect, look, node);
    const whole = !covers && holds(look.place.clip, rect, 3);
    return visibleText(whole ? data : this.wordsInSight(piece, covers ?? []), this.drop);
  }

  isTiny(rect, data) {
    if (rect.height > 24) return this.range.getClientRects()[0].height < LEAST_LINE;
    return rect.width < data.length * 1.5 && rect.width < flat(data).length * 1.5;
  }

  wordsInSight({ node, data, look }, covers) {
    let count = 0;
    const shown = data.replace(/\S+/g, (word, at) => {
      let reason = "clipped";
      if (count++ < MOST_WORDS) {
        this.range.setStart(node, at);
        this.range.setEnd(node, at + word.length);
        const rect = this.range.getBoundingClientRect();
        const part = within(rect, look.place.clip);
        const readable = part.bottom - part.top > rect.height / 3 && part.right - part.left > Math.min(rect.width / 2, 24);
        if (readable && !covers.some((cover) => share(part, cover) > 0.75)) return word;
        if (readable) reason = "covered";
      }
      this.drop(reason, word);
      return "\0";
    });
    return /[^\0\s]/.test(shown) ? shown.replace(/\0(\s*\0)*/g, "…") : "";
  }

  canSee({ element, style, look }) {
    return style.visibility === "visible" && this.scene.shows(element, look);
  }
}

// Turns the pieces into Markdown lines. `items` is what `find` searches.
class Lines {
  lines = [];
  items = [];
  line = "";
  prefix = "";
  opened = []; // where each unfinished control starts in the line
  cells = null;
  code = false;
  rows = new Map();

  constructor(walk) {
    this.walk = walk;
    for (const piece of walk.pieces) this[piece.kind](piece);
    this.break();
  }

  break() {
    if (this.opened.length || this.cells) return this.space();
    const text = this.code ? this.line.trimEnd() : this.line.trim();
    this.line = "";
    if (!text) return;
    this.lines.push(this.prefix + text);
    this.prefix = "";
  }

  space() {
    if (this.line && !this.line.endsWith(" ")) this.line += " ";
  }

  text(piece) {
    const text = this.walk.legible(piece);
    if (!text) return this.space();
    if (!this.opened.length) this.items.push([this.lines.length, "text", text, piece.node.parentElement ?? piece.node.parentNode.host]);
    if (this.code) {
      const [first, ...rest] = text.split("\n");
      this.line += first;
      for (const each of rest) this.break(), (this.line += each);
    } else {
      const plain = text.replace(/\s+/g, " ");
      this.line += plain[0] === " " && this.line.endsWith(" ") ? plain.slice(1) : plain;
    }
  }

  marker({ prefix }) {
    this.break();
    if (!this.opened.length && !this.cells) this.prefix = prefix.startsWith("#") ? this.prefix + prefix : prefix;
  }

  markerEnd() {
    this.break();
    if (!this.opened.length && !this.cells) this.prefix = "";
  }

  fence({ on }) {
    if (this.opened.length || this.cells) return;
    this.break();
    this.code = on;
    if (!on && this.lines.at(-1) === "```") this.lines.pop();
    else this.lines.push("```");
  }

  row() {
    this.break();
    if (!this.opened.length) this.cells = [];
  }

  cellEnd({ span }) {
    if (!this.cells || this.opened.length) return this.space();
    this.cells.push(this.line.trim().replaceAll("|", "\\|"), ...Array(span - 1).fill(""));
    this.line = "";
  }

  rowEnd({ table }) {
    const { cells } = this;
    if (!cells || this.opened.length) return;
    this.cells = null;
    if (!cells.some(Boolean)) return;
    this.lines.push(`| ${cells.join(" | ")} |`);
    if (!table.rows++) this.lines.push(`|${"-|".repeat(cells.length)}`);
  }

  open() {
    this.opened.push(this.line.length);
  }

  close(piece) {
    const start = this.opened.pop();
    const inner = this.line.slice(start);
    const text = inner.trim();
    if (!text && !this.walk.canSee(piece)) return;
    this.line = this.line.slice(0, start) + (inner[0] === " " ? " " : "");
    this.control(piece, text || short(nameOf(piece.element)), true);
    if (inner.endsWith(" ")) this.space();
  }

  control({ element, role }, name, legible) {
    this.items.push([this.lines.length, role, role === "select" && legible ? `${name} ${flat(element.textContent)}` : name, element]);
    this.line += `[${name}](${refs.name(element, this.rows)}${role === "link" ? "" : ` ${role}`}${stateOf(element, role, legible)})`;
  }

  leaf(piece) {
    const { element, role, style, look } = piece;
    const { walk } = this;
    if (holdsSecret.has(element) && element.value) walk.secretField = element.type !== "password" ? "shown" : walk.secretField || "dotted";
    // A styled checkbox or file input hides behind its label.
    const byLabel = /checkbox|radio|file/.test(role) && [...(element.labels ?? [])].some((label) => label.checkVisibility({ opacityProperty: true, visibilityProperty: true }) && label.offsetWidth > LEAST_BOX);
    if (!byLabel && !walk.canSee(piece)) return;
    this.space();
    if (!role) {
      const name = element.position >= 0 ? `${Math.round(element.position * 100)}%` : short(nameOf(element));
      this.line += this.opened.length ? name : `![${name}]`;
    } else {
      const legible = !element.value || (parseFloat(style.fontSize) >= LEAST_BOX && !walk.scene.unreadable(element, style, element.getBoundingClientRect(), look));
      this.control(piece, role === "scrollable" ? "" : short(nameOf(element)), legible || role === "range" || role === "color");
    }
    this.space();
  }

  frame(piece) {
    const { clientWidth, clientHeight } = piece.element;
    if (Math.min(clientWidth, clientHeight) < 2 * LEAST_LINE || !this.walk.canSee(piece)) return;
    this.line += `${FRAME}${frameIds.get(piece.element) ?? ""}${FRAME}`;
    this.break();
  }
}

let lastItems = [];

function read(withItems) {
  const walk = new Walk();
  if (document.documentElement) walk.element(document.documentElement, walk.scene.top(), { depth: 0 });
  const { lines, items } = new Lines(walk);
  lastItems = withItems ? items : [];
  const probe = rootsMayBeHidden;
  rootsMayBeHidden = false;
  return {
    title: flat(document.title),
    text: lines.join("\n"),
    items: lastItems.map((item) => item.slice(0, 3)),
    dropped: walk.dropped,
    dropped_text: walk.droppedText,
    secret_field: walk.secretField,
    probe,
  };
}

// Refs and boxes for the items that the host has picked.
function describe(picked) {
  return picked.map((at) => {
    const found = lastItems[at][3];
    const element = (lastItems[at][1] === "text" && found.closest("label")?.control) || found;
    const { x, y, width, height } = element.getBoundingClientRect();
    return { ref: refs.name(element), box: [x, y, width, height], href: element instanceof HTMLAnchorElement ? element.href : "" };
  });
}

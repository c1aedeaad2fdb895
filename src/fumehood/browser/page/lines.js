const LOOSE_SPACE = /\s{2,}|[^\S ]/g; // leaves single spaces alone, which is far quicker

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
  said = new Set(); // texts of labels that their control has already shown as its name
  latest = ""; // the last control, as it was written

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
    let text = this.walk.shown(piece);
    // Two texts together must not pass for a ref either.
    if (text[0] === "(" && this.line.endsWith("]")) text = `\\${text}`;
    if (!text || (this.said.has(piece) && !this.opened.length)) return this.space();
    if (!this.opened.length)
      this.items.push([this.lines.length, "text", text, piece.node.parentElement ?? piece.node.parentNode.host]);
    if (this.code || (piece.at.keepsLines && !this.opened.length && !this.cells)) {
      const [first, ...rest] = text.split("\n");
      this.line += first;
      for (const each of rest) (this.break(), (this.line += each));
    } else {
      const plain = text.replace(LOOSE_SPACE, " ");
      this.line += plain[0] === " " && this.line.endsWith(" ") ? plain.slice(1) : plain;
    }
  }

  // Its place cannot be measured, so it must lie in the flow of an element that shows, and is cut like a name.
  generated({ element, which, look }) {
    const { scene, drop } = this.walk;
    const style = getComputedStyle(element, which);
    const strings = /^"((?:[^"\\]|\\.)*)"/.exec(style.content);
    if (!strings || style.display === "none") return;
    const words = strings[1].replace(/\\(?:[\da-f]+ ?|(.))/g, (_, escaped) => escaped ?? " ");
    const text = flat(words, drop);
    const own = {
      ...look,
      alpha: look.alpha * style.opacity,
      ground: over(colour(style.backgroundColor), look.ground),
    };
    const inFlow = style.position === "static" && style.transform === "none" && style.textIndent === "0px";
    const shows =
      inFlow &&
      style.maskImage === "none" &&
      style.webkitMaskBoxImageSource === "none" &&
      !this.walk.isMasked({ element, look }) &&
      parseFloat(style.fontSize) >= LEAST_LINE &&
      this.walk.canSee({ element, style, look }) &&
      !scene.unreadable(element, style, element.getBoundingClientRect(), own);
    if (!shows) return drop("generated text", text);
    this.space();
    if (!this.opened.length) this.items.push([this.lines.length, "text", short(text), element]);
    this.line += short(text);
    this.space();
  }

  signStart(piece) {
    piece.before = this.line;
  }

  signEnd({ start: { before }, sign }) {
    if (!this.line.startsWith(before)) return;
    const signed = this.line.slice(before.length).replace(/\S(.*\S)?/, `${sign}$&${sign === "^" ? "" : sign}`);
    this.line = before + signed;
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
    // A wrapper around one control adds nothing to it.
    if (piece.role === "clickable" && text && text === this.latest) return;
    const { ariaLabel } = piece.element;
    if (text && ariaLabel && !text.includes(ariaLabel)) this.walk.drop("unused names", ariaLabel);
    this.line = this.line.slice(0, start) + (inner[0] === " " ? " " : "");
    this.control(piece, text || nameOf(piece.element, this.walk.drop), true);
    if (inner.endsWith(" ")) this.space();
  }

  // A label beside its control is written once, as the control's name.
  takeLabel(element) {
    const name = this.walk.labelOf(element);
    if (!name) return "";
    const label = element.labels[0];
    if (label.parentNode.contains(element)) {
      const before = this.line.trimEnd();
      const follows = this.items.at(-1)?.[1] === "text" && label.contains(this.items.at(-1)[3]);
      if (follows && !this.opened.length) {
        if (before.endsWith(name)) this.line = before.slice(0, -name.length);
        else if (!before && !this.cells && this.lines.at(-1) === name) this.lines.pop();
      }
      if (!label.querySelector("a, button")) for (const piece of this.walk.labels.get(label)) this.said.add(piece);
    }
    return name;
  }

  control(piece, name, legible) {
    const { element, role } = piece;
    this.items.push([
      this.lines.length,
      role,
      role === "select" && legible ? `${name}\t${flat(element.textContent)}` : name,
      element,
    ]);
    const state = stateOf(piece, name, legible, this.walk.drop);
    this.latest = `[${name}](${refs.name(element, this.rows)}${role === "link" ? "" : ` ${role}`}${state})`;
    this.line += this.latest;
  }

  leaf(piece) {
    const { element, role, style, look } = piece;
    const { walk } = this;
    if (holdsSecret.has(element) && element.value)
      walk.secretField = element.type !== "password" ? "shown" : walk.secretField || "dotted";
    // A styled checkbox or file input hides behind its label.
    const byLabel =
      /checkbox|radio|file/.test(role) &&
      [...(element.labels ?? [])].some(
        (label) =>
          label.checkVisibility({ opacityProperty: true, visibilityProperty: true }) && label.offsetWidth > LEAST_BOX,
      );
    const isField = element.localName === "input" || element.localName === "textarea";
    if (!byLabel && !walk.canSee(piece)) {
      const holdsText = isField && role !== "checkbox" && role !== "radio" && !showsDots(element, style);
      return walk.drop("unseen fields and images", (holdsText ? element.value : element.alt) ?? "");
    }
    this.space();
    if (!role) {
      const name = element.position >= 0 ? `${Math.round(element.position * 100)}%` : nameOf(element, walk.drop);
      this.line += this.opened.length ? name : `![${name}]`;
    } else {
      const legible =
        !(element.value || role === "select") ||
        (parseFloat(style.fontSize) >= LEAST_BOX &&
          !walk.isMasked(piece) &&
          !walk.scene.unreadable(element, style, element.getBoundingClientRect(), look));
      const isBox = role === "scrollable" || role === "editor";
      const name = isBox ? "" : (role !== "button" && this.takeLabel(element)) || nameOf(element, walk.drop);
      this.space();
      this.control(piece, name, legible || role === "range" || role === "color");
    }
    this.space();
  }

  frame(piece) {
    const { clientWidth, clientHeight } = piece.element;
    if (Math.min(clientWidth, clientHeight) < 2 * LEAST_LINE || !this.walk.canSee(piece)) return;
    if (this.walk.isMasked(piece)) return;
    this.line += `${FRAME}${frameIds.get(piece.element) ?? ""}${FRAME}`;
    this.break();
  }
}

// One walk over the rendered tree, which gives a list of pieces.

const MOST_DROPPED_KEPT = 20_000;
const MOST_WORDS = 3000; // of one text that is partly hidden
const DEEPEST = 900;
const FRAME = "\x07";
const SKIPPED = new Set(["script", "style", "noscript", "template", "head", "defs", "title", "desc", "metadata"]);
const LEAVES = new Set([
  "input",
  "select",
  "textarea",
  "canvas",
  "img",
  "video",
  "audio",
  "iframe",
  "frame",
  "progress",
  "meter",
]);
const BREAK = { kind: "break" };
const SPACE = { kind: "space" };
const BLANK = /^[ \t\n\r\f]*$/;
const WORD = /[\u3001-\u9fff]|[^\s\u3001-\u9fff]+/g; // Chinese and Japanese have no spaces
const styles = new WeakMap(); // they are live, and dear to make

// Asking every element for its ::before and ::after would be slow, so the style sheets say whom to ask.
const PSEUDO = /::(before|after)/g;
const HAS_WORDS = /^"[^"]*[\p{L}\p{N}*]|attr\(/u;
const writersBySheet = new WeakMap();

function* writersAmong(rules) {
  for (const rule of rules) {
    if (rule.selectorText?.includes("::") && HAS_WORDS.test(rule.style.content)) {
      yield rule.selectorText.replace(/(^|[\s>+~,])(?=::)/g, "$1*").replace(PSEUDO, "");
    } else if (rule.styleSheet) yield* writersIn(rule.styleSheet);
    else if (rule.cssRules?.length) yield* writersAmong(rule.cssRules);
  }
}

function writersIn(sheet) {
  let rules;
  try {
    rules = sheet.cssRules;
  } catch {
    return []; // another origin's sheet cannot be read
  }
  if (writersBySheet.get(sheet)?.count !== rules.length) {
    const selectors = [...writersAmong(rules)];
    // An imported sheet may not have arrived yet.
    if (document.readyState !== "complete") return selectors;
    writersBySheet.set(sheet, { count: rules.length, selectors });
  }
  return writersBySheet.get(sheet).selectors;
}

// The elements to which a style sheet adds words.
function writtenOn() {
  const selectors = [...document.styleSheets, ...document.adoptedStyleSheets].flatMap(writersIn);
  // :is() passes over a selector that it cannot use, where a plain list would throw.
  return new Set(selectors.length ? document.querySelectorAll(`:is(${selectors.join()})`) : []);
}

class Walk {
  written = writtenOn();
  styled = styledElements();
  scene = new Scene();
  range = document.createRange();
  pieces = [];
  dropped = {};
  droppedText = "";
  droppedMarkup = ""; // kept last: ordinary pages have so much of it that it would crowd out the rest
  labels = new Map(); // each label's texts
  secretField = "";

  drop = (reason, text) => {
    const trimmed = text.trim() || (reason === "invisible characters" ? text : "");
    if (!trimmed) return;
    this.dropped[reason] = (this.dropped[reason] ?? 0) + trimmed.length;
    const kept = reason === "not displayed" || reason === "comments" ? "droppedMarkup" : "droppedText";
    if (this[kept].length < MOST_DROPPED_KEPT)
      this[kept] += reason === "invisible characters" ? trimmed : `${trimmed}\n`;
  };

  children(element, root, tag, style, look, at) {
    const first = (root ?? element).firstChild;
    const assigned = tag === "slot" ? element.assignedNodes() : null;
    if (assigned?.length) for (const node of assigned) this.node(node, style, look, at);
    else for (let node = first; node; node = node.nextSibling) this.node(node, style, look, at);
  }

  node(node, style, look, at) {
    const type = node.nodeType;
    if (type === Node.ELEMENT_NODE) {
      if (at.folded && node.localName !== "summary") this.drop("not displayed", node.textContent);
      else this.element(node, look, at);
    } else if (type === Node.TEXT_NODE) {
      const { data } = node;
      if (at.folded) this.drop("not displayed", data);
      else if (!at.pre && BLANK.test(data)) {
        this.pieces.push(at.keepsLines && data.includes("\n") ? BREAK : SPACE);
        at.label?.push(SPACE);
      } else {
        const piece = {
          kind: "text",
          node,
          data,
          style,
          look,
          at,
          shown: undefined,
        };
        this.pieces.push(piece);
        at.label?.push(piece);
      }
    } else if (type === Node.COMMENT_NODE) this.drop("comments", node.data);
  }

  element(element, outer, around) {
    const tag = element.localName;
    if (SKIPPED.has(tag)) return;
    let style = styles.get(element);
    let { isUnchecked } = around;
    if (!style) {
      styles.set(element, (style = getComputedStyle(element)));
      if (!isUnchecked && (isUnchecked = mayHaveRoot(tag))) unchecked.push(element);
    }
    const { display } = style;
    if (display === "none" || around.depth > DEEPEST) return this.drop("not displayed", element.textContent);
    const { pieces } = this;
    if (tag === "br") return void pieces.push(BREAK);
    const inline = display === "inline" || display === "contents";
    const root = rootOf(element);
    // A shadow root has sheets of its own, and drawings and formulas have attributes that style them.
    const isForeseen = around.isForeseen && !root && tag !== "svg" && tag !== "math";
    const isPlain = isForeseen && PLAIN_TAGS.has(tag) && !this.styled.has(element);
    const contentVisibility = inline || isPlain ? "visible" : style.contentVisibility;
    const look =
      isPlain || display === "contents" ? outer : this.scene.enter(element, tag, style, display, contentVisibility, outer);
    if (contentVisibility === "hidden") return this.drop("not displayed", element.textContent);
    // Items that lie side by side read as one line.
    const edge = inline ? null : display.startsWith("inline") || around.row || tag === "text" ? SPACE : BREAK;
    const role = roleOf(element, tag, style, around);
    const at = {
      depth: around.depth + 1,
      pointer: around.pointer || !!role || (tag === "label" && !!element.control),
      pre: around.pre,
      list: around.list,
      table: around.table,
      row: display === "contents" && around.row,
      folded: tag === "details" && !element.open,
      control: around.control || (!!role && role !== "clickable"),
      label: around.label,
      editor: around.editor,
      keepsLines: inline ? around.keepsLines : style.whiteSpaceCollapse !== "collapse",
      ink: null,
      isUnchecked,
      isForeseen: isForeseen && contentVisibility !== "auto", // where it is put off, animations have not begun
    };
    if (tag === "label") this.labels.set(element, (at.label = []));
    if (display === "flex" && element.childElementCount < 6 && element.offsetHeight < 80)
      at.row = style.flexDirection === "row";
    if (edge) pieces.push(edge);
    if (look.place.scroller.element === element && !role)
      pieces.push({ kind: "leaf", element, role: "scrollable", style, look });
    // Code editors take their keys in a hidden field. Only the cursor tells where to click.
    if (tag === "div" && !at.pointer && !at.editor && style.cursor === "text") {
      at.editor = true;
      pieces.push({ kind: "leaf", element, role: "editor", style, look });
    }
    const close = this.structure(element, tag, display, at);
    if (tag === "iframe" || tag === "frame") pieces.push({ kind: "frame", element, style, look });
    else if (LEAVES.has(tag)) {
      if (role || element.alt || element.position >= 0) pieces.push({ kind: "leaf", element, role, style, look });
    } else {
      // Without these, an old price reads as the price, and 10³ as 103.
      const sign = tag === "sup" ? "^" : !isPlain && element.firstChild?.data && style.textDecorationLine === "line-through" ? "~~" : "";
      if (role) pieces.push({ kind: "open" });
      else if (tag === "svg" && element.ariaLabel) pieces.push({ kind: "leaf", element, style, look });
      const isWrittenOn = this.written.has(element);
      if (isWrittenOn) pieces.push({ kind: "generated", element, which: "::before", look });
      const start = sign && { kind: "signStart" };
      if (sign) pieces.push(start);
      this.children(element, root, tag, style, look, at);
      if (sign) pieces.push({ kind: "signEnd", start, sign });
      if (isWrittenOn) pieces.push({ kind: "generated", element, which: "::after", look });
      if (role) pieces.push({ kind: "close", element, role, style, look });
    }
    if (close) pieces.push(close);
    if (edge) pieces.push(edge);
  }

  // Adds what opens a heading, an item, a cell or a block of code, and returns what closes it.
  structure(element, tag, display, at) {
    const { pieces } = this;
    let prefix;
    if (tag.length === 2 && tag[0] === "h" && tag[1] >= "1" && tag[1] <= "6") prefix = `${"#".repeat(+tag[1])} `;
    else if (tag === "ul" || tag === "ol")
      at.list = { indent: at.list ? `${at.list.indent}  ` : "", number: tag === "ol" ? element.start : null };
    else if (display === "list-item" && at.list && tag === "li")
      prefix = at.list.indent + (at.list.number === null ? "- " : `${at.list.number++}. `);
    else if (tag === "table") at.table = element.querySelector("table, h1, h2, h3, pre") ? null : { rows: 0 };
    else if (tag === "tr" && at.table && display === "table-row")
      return (pieces.push({ kind: "row" }), { kind: "rowEnd", table: at.table });
    else if ((tag === "td" || tag === "th") && at.table && display === "table-cell")
      return { kind: "cellEnd", span: Math.min(element.colSpan, 20) };
    else if (tag === "pre" && !at.pre)
      return ((at.pre = true), pieces.push({ kind: "fence", on: true }), { kind: "fence", on: false });
    else if (tag === "dialog" || (display !== "inline" && element.ariaModal === "true")) prefix = "Dialog: ";
    return prefix && (pieces.push({ kind: "marker", prefix }), { kind: "markerEnd" });
  }

  // A label's text is asked for twice, but what is dropped of it must count once.
  shown(piece) {
    return (piece.shown ??= this.legible(piece));
  }

  // What a person can read of a control's label.
  labelOf(element) {
    const texts = this.labels.get(element.labels?.[0]) ?? [];
    return texts
      .map((piece) => (piece === SPACE ? " " : this.shown(piece)))
      .join("")
      .replaceAll("](", "]\\(")
      .replace(/\s+/g, " ")
      .trim();
  }

  // What a person can read of a text.
  legible(piece) {
    const { node, data, style, look, at } = piece;
    const { range, scene } = this;
    if (at.pre && BLANK.test(data)) return data;
    range.selectNodeContents(node);
    const rect = boxOf(range);
    const ink = (at.ink ??= new Ink(node.parentNode, style));
    let reason;
    if (!ink.isVisible || !(rect.width || rect.height)) reason = "not displayed";
    else if (rect.height < LEAST_LINE || (data.length > 3 && this.isTiny(rect, data))) reason = "tiny";
    else reason = scene.outOfSight(rect, look) ?? scene.unreadable(node, style, rect, look, ink);
    if (reason) return (this.drop(reason, data), "");
    const covers = scene.covers(rect, look, node);
    const whole = !covers && !look.masks && holds(look.place.clip, rect, 3);
    return visibleText(whole ? data : this.wordsInSight(piece, covers ?? []), this.drop);
  }

  isTiny(rect, data) {
    if (rect.height > 24) return this.range.getClientRects()[0].height < LEAST_LINE;
    return rect.width < data.length * 1.5 && rect.width < flat(data).length * 1.5;
  }

  wordsInSight({ node, data, look }, covers) {
    let count = 0;
    const shown = data.replace(WORD, (word, at) => {
      let reason = "clipped";
      if (count++ < MOST_WORDS) {
        this.range.setStart(node, at);
        this.range.setEnd(node, at + word.length);
        const rect = boxOf(this.range);
        const part = within(rect, look.place.clip);
        const readable =
          part.bottom - part.top > rect.height / 3 && part.right - part.left > Math.min(rect.width / 2, 24);
        if (readable) {
          if (covers.some((cover) => share(part, cover) > 0.75)) reason = "covered";
          else if (look.masks && isMasked(part, look)) reason = "masked";
          else return word;
        }
      }
      this.drop(reason, word);
      return "\0";
    });
    return /[^\0\s]/.test(shown) ? shown.replace(/\0(\s*\0)*/g, "…") : "";
  }

  canSee({ element, style, look }) {
    return style.visibility === "visible" && this.scene.shows(element, look);
  }

  // For words whose own place cannot be measured: a field's value, a style sheet's, a frame's.
  isMasked({ element, look }) {
    return !!look.masks && isMasked(boxOf(element), look);
  }
}

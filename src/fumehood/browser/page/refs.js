// Names for elements. A ref is never given twice, and never moves to another element.

const ROWS = "tr, li, article, [role=row], [role=listitem]";

class Refs {
  prefix = "e";
  next = 1;
  byElement = new WeakMap();
  byName = new Map();

  // A framework may reuse a row's elements for another item. Then they are no longer what was meant.
  static rowOf(element, cache) {
    const row = element.closest(ROWS);
    if (!row || cache?.has(row)) return row ? cache.get(row) : "";
    const texts = document.createTreeWalker(row, NodeFilter.SHOW_TEXT);
    let key = "";
    while (!key && texts.nextNode()) if (!texts.currentNode.parentElement?.closest("button, select, textarea, script, style")) key = texts.currentNode.data.trim();
    cache?.set(row, key);
    return key;
  }

  static meaningOf(element) {
    if (element instanceof HTMLInputElement) return `${element.name} ${/submit|button|checkbox|radio/.test(element.type) ? element.value : ""}`;
    const holdsInput = element.isContentEditable || element.localName === "textarea" || element.localName === "select";
    return holdsInput || element.childElementCount > 8 ? "" : `${element.textContent} ${element.getAttribute("href")} ${element.ariaLabel}`;
  }

  name(element, rows) {
    const row = Refs.rowOf(element, rows);
    let entry = this.byElement.get(element);
    if (!entry || entry.row !== row) {
      if (entry) this.byName.delete(entry.name);
      entry = { name: this.prefix + this.next++, element: new WeakRef(element), row };
      this.byElement.set(element, entry);
      this.byName.set(entry.name, entry);
    }
    entry.meaning = Refs.meaningOf(element);
    return entry.name;
  }

  element(name) {
    const entry = this.byName.get(name);
    const element = entry?.element.deref();
    if (!element?.isConnected) throw new Problem("stale", "it is no longer on the page");
    if (entry.row !== Refs.rowOf(element) || entry.meaning !== Refs.meaningOf(element)) throw new Problem("stale", "it has changed since it was observed");
    return element;
  }
}

class Problem extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

const refs = new Refs();
const frameIds = new WeakMap();
const frameOwners = new Map();
const holdsSecret = new WeakSet();

// A list of any length, of which only the rows in sight exist, and only the pages near them are held.

import { h } from "./dom.js";

const ROW = 36; // pixels, as in run.css
const PAGE = 100;
const MOST_PAGES = 30;
const TALLEST = 8_000_000; // browsers cut off an element that is much taller, so past this the scroll bar is scaled

export class VirtualList {
  total = 0;
  selected = -1;
  following = false;
  #pages = new Map(); // by number: {rows, age}
  #age = 0;
  #busy = false;
  #shown = new Map(); // by index: [the row's JSON, its element]
  #window = h(".window");
  #height = h(".height", this.#window);

  /** `fetch(start, count)` gives {total, rows}; `build(row)` an element. */
  constructor({ label, fetch, build, onselect, ondraw, onerror }) {
    Object.assign(this, { fetch, build, onselect, ondraw, onerror });
    const properties = { role: "listbox", tabindex: 0, "aria-label": label, "data-stop": true };
    this.element = h(".virtual", { ...properties, onscroll: () => this.#scrolled(), onkeydown: (event) => this.#key(event) }, this.#height);
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  /** The rows may have changed. Those in sight stay until new ones have come. */
  refresh() {
    this.#age += 1;
    this.#draw();
  }

  /** It is another list now. */
  reset() {
    this.#pages = new Map();
    this.selected = -1;
    this.element.scrollTop = 0;
    this.refresh();
  }

  follow() {
    this.following = true;
    this.#draw();
  }

  select(index) {
    this.selected = Math.min(index, this.total - 1);
    if (index >= 0) {
      this.following = false;
      const top = Math.min(Math.max(this.#top, (this.selected + 1) * ROW - this.element.clientHeight), this.selected * ROW);
      this.element.scrollTop = top / this.#scale;
    }
    this.#draw();
  }

  get #scale() {
    const sight = this.element.clientHeight;
    return this.total * ROW > TALLEST ? (this.total * ROW - sight) / (TALLEST - sight) : 1;
  }

  get #top() {
    return this.element.scrollTop * this.#scale;
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.element;
    if (scrollTop !== this.placed) this.following = this.selected < 0 && scrollHeight - scrollTop - clientHeight < 4;
    this.#draw();
  }

  #key(event) {
    const [at, page] = [this.selected, Math.floor(this.element.clientHeight / ROW)];
    const by = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page, Home: -Infinity }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (by) this.select(at < 0 && by > -Infinity ? Math.ceil(this.#top / ROW) : Math.max(at + by, 0));
    else if (event.key === "End" || event.key === "Escape") this.select(-1);
    else return;
    if (event.key === "End") this.follow();
    event.preventDefault();
  }

  #rowAt = (index) => this.#pages.get(Math.floor(index / PAGE))?.rows[index % PAGE];

  #element(index) {
    const row = this.#rowAt(index);
    const key = JSON.stringify(row ?? null);
    if (this.#shown.get(index)?.[0] === key) return this.#shown.get(index);
    const element = row ? this.build(row) : h(".row.blank");
    Object.assign(element, { id: `row-${index}`, role: "option", ariaPosInSet: index + 1, onclick: () => this.select(index) });
    return [key, element];
  }

  #draw() {
    const { element } = this;
    this.#height.style.height = `${Math.min(this.total * ROW, TALLEST)}px`;
    if (this.following) element.scrollTop = element.scrollHeight;
    this.placed = element.scrollTop;
    const first = Math.max(Math.floor(this.#top / ROW) - 5, 0);
    const last = Math.min(Math.ceil((this.#top + element.clientHeight) / ROW) + 5, this.total);
    const shown = new Map();
    for (let index = first; index < last; index++) shown.set(index, this.#element(index));
    for (const [index, [, old]] of this.#shown) if (shown.get(index)?.[1] !== old) old.remove();
    let next = null;
    for (const [index, [, row]] of [...shown].reverse()) {
      Object.assign(row, { ariaSelected: index === this.selected, ariaSetSize: this.total });
      if (!row.isConnected) this.#window.insertBefore(row, next);
      next = row;
    }
    this.#shown = shown;
    this.#window.style.transform = `translateY(${element.scrollTop + first * ROW - this.#top}px)`;
    element.setAttribute("aria-activedescendant", shown.has(this.selected) ? `row-${this.selected}` : "");
    if (this.selected < 0 || this.#rowAt(this.selected)) this.onselect(this.#rowAt(this.selected));
    this.ondraw(this.#pages.size > 0);
    const wanted = [first, Math.max(last - 1, 0), last + PAGE / 2, first - PAGE / 2];
    const pages = wanted.filter((index) => index >= 0 && index <= this.total).map((index) => Math.floor(index / PAGE));
    const missing = [...pages, 0].slice(0, pages.length || 1).find((page) => this.#pages.get(page)?.age !== this.#age);
    if (missing !== undefined && !this.#busy && element.isConnected) this.#load(missing);
  }

  /** One at a time, so that dragging the scroll bar asks only for where it is now. */
  async #load(page) {
    const [pages, age] = [this.#pages, this.#age];
    this.#busy = true;
    try {
      const { total, rows } = await this.fetch(page * PAGE, PAGE);
      pages.delete(page);
      pages.set(page, { rows, age });
      if (pages.size > MOST_PAGES) pages.delete(pages.keys().next().value);
      if (pages === this.#pages) this.total = total;
    } catch (error) {
      this.onerror(error);
      await new Promise((resolve) => setTimeout(resolve, 2000));
    }
    this.#busy = false;
    this.#draw();
  }
}

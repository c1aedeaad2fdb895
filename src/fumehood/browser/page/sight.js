// What a person can see: colours, clipping and what lies on top. Coordinates are the viewport's.

const LEAST_ALPHA = 0.1;
const LEAST_CONTRAST = 1.15;
const LEAST_LINE = 5; // pixels high
const LEAST_BOX = 4;
const BAND = 256; // painted boxes are indexed by bands of this height
const PICTURES = new Set(["img", "video", "canvas", "svg", "iframe", "object", "embed"]);
// Within a line, these cannot be transformed.
const PHRASES = new Set(["a", "span", "code", "em", "strong", "b", "i", "small", "label"]);
const colours = new Map();
let brush;

function colour(text) {
  let known = colours.get(text);
  if (!known) {
    const plain = /^rgba?\(([\d.]+), ([\d.]+), ([\d.]+)(?:, ([\d.e-]+))?\)$/.exec(text);
    if (plain) known = [+plain[1], +plain[2], +plain[3], +(plain[4] ?? 1)];
    else {
      brush ??= new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
      brush.clearRect(0, 0, 1, 1);
      brush.fillStyle = "#0000";
      brush.fillStyle = text;
      brush.fillRect(0, 0, 1, 1);
      const [red, green, blue, alpha] = brush.getImageData(0, 0, 1, 1).data;
      known = [red, green, blue, alpha / 255];
    }
    colours.set(text, known);
  }
  return known;
}

// A ground of null is a picture, against which any ink may show.
function over(top, ground, alpha = top[3]) {
  if (alpha >= 1) return top;
  return ground && [0, 1, 2].map((at) => top[at] * alpha + ground[at] * (1 - alpha)).concat(1);
}

function brightness(each) {
  return (each[4] ??=
    0.05 + 0.2126 * (each[0] / 255) ** 2.2 + 0.7152 * (each[1] / 255) ** 2.2 + 0.0722 * (each[2] / 255) ** 2.2);
}

function standsOut(ink, ground, alpha) {
  if (!ground) return true;
  const shown = over(ink, ground, alpha);
  const ratio = brightness(shown) / brightness(ground);
  if (ratio > LEAST_CONTRAST || 1 / ratio > LEAST_CONTRAST) return true;
  return [0, 1, 2].some((at) => Math.abs(shown[at] - ground[at]) > 64);
}

const COLOUR_IN_TEXT = /(?:rgba?|oklch|oklab|lab|lch|color)\([^)]*\)/g;

// The fill of a background image: one colour for a gradient that is really plain, else unknown.
function imageFill(image) {
  const stops = image.includes("url(") ? [] : (image.match(COLOUR_IN_TEXT) ?? []).map(colour);
  return stops.length && stops.every((stop) => stop[3] === stops[0][3] && !standsOut(stop, stops[0], 1))
    ? stops[0]
    : null;
}

const box = (left, top, right, bottom) => ({ left, top, right, bottom });
const within = (a, b) =>
  box(Math.max(a.left, b.left), Math.max(a.top, b.top), Math.min(a.right, b.right), Math.min(a.bottom, b.bottom));
const touches = (a, b) => a.left < b.right - 1 && a.right > b.left + 1 && a.top < b.bottom - 1 && a.bottom > b.top + 1;
const holds = (a, b, slack = 1) =>
  a.left <= b.left + slack && a.right >= b.right - slack && a.top <= b.top + slack && a.bottom >= b.bottom - slack;
const NOWHERE = box(0, 0, 0, 0);

// As plain numbers: each read of a DOMRect is a call into the browser.
function boxOf(measured) {
  const { x, y, width, height } = measured.getBoundingClientRect();
  return { left: x, top: y, right: x + width, bottom: y + height, width, height };
}

function share(part, whole) {
  const wide = Math.min(part.right, whole.right) - Math.max(part.left, whole.left);
  const high = Math.min(part.bottom, whole.bottom) - Math.max(part.top, whole.top);
  return wide > 0 && high > 0 ? (wide * high) / ((part.right - part.left) * (part.bottom - part.top)) : 0;
}

// The box around what `clip` or `clip-path` leaves.
function clipShape(shape, rect) {
  const [, kind, inside] = /^(\w+)\((.*)\)/.exec(shape) ?? [];
  const parts = (inside ?? "").split(/ round | at /)[0].match(/auto|-?[\d.]+(?:e[+-]?\d+)?%?/g) ?? [];
  const size = (part, whole, otherwise = 0) =>
    part === "auto" ? otherwise : part.endsWith("%") ? (parseFloat(part) * whole) / 100 : +part;
  const { left, top, width, height } = rect;
  if (!parts.length || inside.includes("calc")) return rect;
  if (kind === "rect")
    return box(
      left + size(parts[3], width),
      top + size(parts[0], height),
      left + size(parts[1], width, width),
      top + size(parts[2], height, height),
    );
  if (kind === "inset") {
    const [above, after = above, below = above, before = after] = parts;
    return box(
      left + size(before, width),
      top + size(above, height),
      rect.right - size(after, width),
      rect.bottom - size(below, height),
    );
  }
  if (kind === "polygon") {
    const [xs, ys] = [0, 1].map((odd) =>
      parts.filter((_, at) => at % 2 === odd).map((part) => size(part, odd ? height : width)),
    );
    return box(left + Math.min(...xs), top + Math.min(...ys), left + Math.max(...xs), top + Math.max(...ys));
  }
  return (kind === "circle" || kind === "ellipse") && parts.some((part) => size(part, height) < LEAST_BOX)
    ? NOWHERE
    : rect;
}

function liesOnAShape(text, rect) {
  const shapes = text.ownerSVGElement?.querySelectorAll("rect, circle, ellipse, path, polygon, image, use") ?? [];
  return [...shapes].some((shape) => touches(shape.getBoundingClientRect(), rect));
}

// A layer is a path through stacking contexts, as pairs of z-index and order.
function compareLayers(a, b) {
  for (let at = 0; at < a.length || at < b.length; at += 2) {
    if (at >= a.length) return b[at] < 0 ? 1 : -1;
    if (at >= b.length) return a[at] < 0 ? -1 : 1;
    if (a[at] !== b[at] || a[at + 1] !== b[at + 1]) return a[at] - b[at] || a[at + 1] - b[at + 1];
  }
  return 0;
}

// What an element's texts share.
class Ink {
  constructor(holder, style) {
    this.isVisible = style.visibility === "visible";
    this.isDrawn = holder instanceof SVGElement;
    this.colour = colour(this.isDrawn ? style.fill : style.webkitTextFillColor);
    this.alpha = this.colour[3] * (this.isDrawn ? +style.fillOpacity : 1);
  }
}

class Scene {
  order = 0;
  bands = new Map();
  huge = [];
  view = box(0, 0, innerWidth, innerHeight);

  top() {
    const page = document.scrollingElement ?? document.documentElement;
    const backwards = getComputedStyle(page).direction === "rtl" ? page.scrollWidth - page.clientWidth : 0;
    const [wide, high] = [Math.max(page.scrollWidth, innerWidth), Math.max(page.scrollHeight, innerHeight)];
    const clip = box(-scrollX - backwards, -scrollY, wide - scrollX - backwards, high - scrollY);
    const scheme = getComputedStyle(document.documentElement).colorScheme;
    const ground =
      scheme.includes("dark") && !scheme.includes("light") ? colour("rgb(18, 18, 18)") : colour("rgb(255, 255, 255)");
    const scroller = { view: this.view, moves: high > innerHeight + 1 };
    const place = { clip, scroller };
    return { ground, alpha: 1, place, absolute: place, fixed: null, layer: [], context: [], cutOut: false, masks: null };
  }

  // How things look within an element. Most change nothing, and share their parent's object.
  // Reading styles is most of a walk's time, so each is read once, and only where it can have an effect.
  // One that is added here belongs in DECISIVE too.
  enter(element, tag, style, display, contentVisibility, outer) {
    const { position, opacity, backgroundColor, backgroundImage, clipPath, filter } = style;
    const fill = colour(backgroundColor);
    const isPicture = PICTURES.has(tag);
    const isBox = display !== "inline";
    const overflow = isBox ? style.overflow : "visible";
    const transformed =
      filter !== "none" ||
      ((isBox || !PHRASES.has(tag)) && style.transform !== "none") ||
      (isBox && style.translate !== "none");
    const contained = isBox && /paint|strict|content/.test(style.contain);
    const putOff = contentVisibility === "auto";
    const masked = style.maskImage !== "none" || style.webkitMaskBoxImageSource !== "none";
    const positioned = position !== "static" || transformed;
    const painted = fill[3] > 0 || backgroundImage !== "none" || isPicture;
    const clips = overflow !== "visible" || clipPath !== "none" || contained || masked;
    if (!positioned && !painted && opacity === "1" && !clips && !putOff) return outer;

    const look = { ...outer };
    const rect = boxOf(element);
    const isRoot = element === document.documentElement || element === document.body;
    look.alpha *=
      +opacity *
      (filter === "none" ? 1 : /blur\((?:[4-9]|\d\d)/.test(filter) ? 0 : +(/opacity\(([\d.]+)/.exec(filter)?.[1] ?? 1));
    const onTop = (position === "fixed" || position === "absolute") && element.matches(":modal, :popover-open");
    if (position === "absolute") look.place = outer.absolute;
    if (position === "fixed")
      look.place = (!onTop && outer.fixed) || { clip: this.view, scroller: { view: this.view, moves: false } };
    if (position === "sticky") look.place = { clip: look.place.clip, scroller: { view: rect, moves: false } };
    let { clip, scroller } = look.place;
    if (onTop) look.masks = null;
    if (masked) look.masks = [...(look.masks ?? []), new Mask(style, rect, scroller)];
    // Pushed far to the side, it widens the page, but nobody scrolls there.
    if (positioned && position !== "sticky" && scroller.view === this.view && rect.left + scrollX > 2 * innerWidth)
      clip = NOWHERE;
    if (clipPath !== "none") clip = within(clip, clipShape(clipPath, rect));
    if ((position === "absolute" || position === "fixed") && style.clip !== "auto")
      clip = within(clip, clipShape(style.clip, rect));
    if (positioned || opacity !== "1") {
      const { zIndex } = style;
      look.layer = onTop ? [Infinity, ++this.order] : [...outer.context, +zIndex || 0, ++this.order];
      if (zIndex !== "auto" || onTop || transformed || opacity !== "1" || position === "fixed" || position === "sticky")
        look.context = look.layer;
    }
    if (painted && !(look.cutOut ||= style.backgroundClip === "text")) {
      const image = backgroundImage === "none" ? undefined : imageFill(backgroundImage);
      const own = image === undefined ? fill : image && over(image, fill[3] ? fill : image);
      look.ground =
        own && !(isPicture && tag !== "svg") ? over(own, outer.ground, own[3] * look.alpha) : null;
      // A picture may have holes, so it hides text only where it lies in a layer of its own.
      const opaque = look.alpha > 0.9 && (fill[3] > 0.9 || own?.[3] > 0.9 || tag === "img");
      if (isRoot && outer.layer === look.layer) this.canvas = look.ground;
      else if (style.visibility === "visible")
        this.paint(element, within(rect, clip), look, opaque, isPicture || !own ? null : look.ground);
    }
    if (position !== "static") this.paintOverlays(element, rect, look);
    if (contained && overflow === "visible" && !isRoot) clip = within(clip, rect);
    // Until somebody scrolls near it, its content adds nothing to the height of the page.
    if (putOff && rect.top > innerHeight && rect.top <= clip.bottom) clip = { ...clip, bottom: Infinity };
    if (overflow !== "visible" && !isRoot)
      ({ clip, scroller } = this.overflow(element, style, rect, clip, scroller));
    look.place = { clip, scroller };
    if (positioned) look.absolute = look.place;
    if (transformed) look.fixed = look.place;
    return look;
  }

  overflow(element, style, rect, outerClip, outerScroller) {
    const view = within(rect, outerClip);
    if (view.right - view.left < LEAST_BOX || view.bottom - view.top < LEAST_BOX)
      return { clip: NOWHERE, scroller: outerScroller };
    const clip = { ...view };
    let moves = false;
    for (const [mode, start, end, offset, whole, shown] of [
      [style.overflowX, "left", "right", element.scrollLeft, element.scrollWidth, element.clientWidth],
      [style.overflowY, "top", "bottom", element.scrollTop, element.scrollHeight, element.clientHeight],
    ]) {
      if (mode === "visible") [clip[start], clip[end]] = [outerClip[start], outerClip[end]];
      else if ((mode === "auto" || mode === "scroll") && whole > shown + 1) {
        moves = true;
        const before =
          style.direction === "rtl" && start === "left" ? whole - shown + offset : offset < 0 ? whole : offset;
        [clip[start], clip[end]] = [rect[start] - before, rect[end] + whole - shown - Math.max(offset, 0)];
      }
    }
    return { clip, scroller: moves ? { view, moves, element } : outerScroller };
  }

  paintOverlays(element, rect, look) {
    for (const which of element.firstChild ? ["::before", "::after"] : []) {
      const style = getComputedStyle(element, which);
      if (style.content === "none" || style.position !== "absolute" || style.transform !== "none") continue;
      const [left, top] = [rect.left + parseFloat(style.left), rect.top + parseFloat(style.top)];
      const fill = colour(style.backgroundColor);
      const layer = [...look.context, +style.zIndex || 0, which === "::after" ? this.order + 0.5 : this.order];
      const area = box(left, top, left + parseFloat(style.width), top + parseFloat(style.height));
      const isPicture = style.backgroundImage !== "none";
      if (fill[3] || isPicture)
        this.paint(
          null,
          area,
          { ...look, layer },
          fill[3] * style.opacity * look.alpha > 0.9,
          isPicture ? null : over(fill, look.ground),
        );
    }
  }

  paint(element, rect, look, opaque, ground) {
    if (!(rect.right - rect.left > 1 && rect.bottom - rect.top > 1)) return;
    const entry = { element, rect, layer: look.layer, scroller: look.place.scroller, opaque, ground };
    const [first, last] = [Math.floor(rect.top / BAND), Math.floor(rect.bottom / BAND)];
    if (last - first > 16) return void this.huge.push(entry);
    for (let band = first; band <= last; band++) this.bands.get(band)?.push(entry) ?? this.bands.set(band, [entry]);
  }

  *around(rect) {
    yield* this.huge;
    for (let band = Math.floor(rect.top / BAND); band <= rect.bottom / BAND && band < rect.top / BAND + 64; band++)
      yield* this.bands.get(band) ?? [];
  }

  // The opaque boxes above this one that no scrolling would move off it.
  covers(rect, look, node) {
    const { scroller } = look.place;
    let found;
    const consider = (each) => {
      if (
        each.layer === look.layer ||
        !each.opaque ||
        !touches(each.rect, rect) ||
        compareLayers(each.layer, look.layer) <= 0
      )
        return;
      if (each.scroller !== scroller && scroller.moves && !holds(each.rect, scroller.view)) return;
      // Text with a negative z-index lies beneath its own ancestors' backgrounds.
      if (each.element?.contains(node) && holds(each.rect, rect) && each.layer.length && look.layer.at(-2) >= 0) return;
      (found ??= []).push(each.rect);
    };
    this.huge.forEach(consider);
    const last = Math.min(rect.bottom / BAND, rect.top / BAND + 64);
    for (let band = Math.floor(rect.top / BAND); band <= last; band++) this.bands.get(band)?.forEach(consider);
    return found;
  }

  // Why text in this style cannot be read, if it cannot. Masks are judged apart, word by word.
  unreadable(node, style, rect, look, pen = new Ink(node.parentNode, style)) {
    if (look.alpha < LEAST_ALPHA) return "transparent";
    if (look.cutOut) return null;
    const { isDrawn, colour: ink } = pen;
    const alpha = pen.alpha * look.alpha;
    const apart = look.layer.length > 0 && look.place.scroller;
    if (alpha >= LEAST_ALPHA && !apart && standsOut(ink, look.ground, alpha)) return null;
    if (isDrawn && alpha >= LEAST_ALPHA && liesOnAShape(node.parentNode, rect)) return null;
    // It may lie over something other than its ancestors: the topmost box beneath it decides.
    let beneath;
    for (const each of this.around(rect)) {
      if (
        share(rect, each.rect) > 0.5 &&
        compareLayers(each.layer, look.layer) <= 0 &&
        (each.scroller === look.place.scroller || each.element?.contains(node))
      ) {
        if (
          !beneath ||
          compareLayers(each.layer, beneath.layer) > 0 ||
          (each.layer === beneath.layer &&
            (!each.element ||
              !beneath.element ||
              beneath.element.compareDocumentPosition(each.element) & Node.DOCUMENT_POSITION_FOLLOWING))
        )
          beneath = each;
      }
    }
    // A drawing counts as a picture, but this text lies on none of its shapes.
    const ground = beneath && !(isDrawn && beneath.element?.contains(node)) ? beneath.ground : look.ground;
    if (alpha >= LEAST_ALPHA && standsOut(ink, ground, alpha)) return null;
    const edges = (style.textShadow.match(COLOUR_IN_TEXT) ?? []).concat(
      parseFloat(style.webkitTextStrokeWidth) ? style.webkitTextStrokeColor : [],
    );
    if (edges.map(colour).some((edge) => edge[3] >= LEAST_ALPHA && standsOut(edge, ground, edge[3]))) return null;
    return alpha < LEAST_ALPHA ? "transparent" : "same colour as its ground";
  }

  outOfSight(rect, look) {
    return share(rect, look.place.clip) > 0
      ? null
      : rect.right + scrollX <= 0 || rect.bottom + scrollY <= 0 || rect.left > innerWidth
        ? "off-screen"
        : "clipped";
  }

  shows(element, look) {
    const rect = boxOf(element);
    const part = within(rect, look.place.clip);
    if (look.alpha < LEAST_ALPHA || part.right - part.left < LEAST_BOX || part.bottom - part.top < LEAST_BOX)
      return false;
    return !this.covers(rect, look, element)?.some((cover) => holds(cover, part));
  }
}

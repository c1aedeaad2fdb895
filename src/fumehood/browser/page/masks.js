// How much a CSS mask lets through at a point. What cannot be worked out, such as a picture, lets nothing through.

// Across a word's box. Unevenly spaced, so that no stripes fit between them.
const SAMPLES = [[0.11, 0.43], [0.29, 0.62], [0.53, 0.5], [0.73, 0.37], [0.88, 0.57]];
const COMPOSITES = {
  add: (top, rest) => top + rest * (1 - top),
  subtract: (top, rest) => top * (1 - rest),
  intersect: (top, rest) => top * rest,
  exclude: (top, rest) => top + rest - 2 * top * rest,
};

// Splits a computed value, outside its brackets.
function partsOf(value, separator) {
  const parts = [""];
  let depth = 0;
  for (const letter of value) {
    depth += (letter === "(") - (letter === ")");
    if (letter === separator && !depth) parts.push("");
    else parts[parts.length - 1] += letter;
  }
  return parts.map((part) => part.trim());
}

// In pixels, or NaN. Chromium gives a calc() as a plain sum.
function lengthOf(value, whole) {
  const terms = value.replace(/^calc\((.*)\)$/, "$1").replaceAll(" - ", " + -").split(" + ");
  const size = (term) => +term.replace(/(px|%)$/, "") * (term.endsWith("%") ? whole / 100 : 1);
  return terms.reduce((sum, term) => sum + size(term), 0);
}

// Each gives the length of its gradient's line, and where on that line a point of the tile lies.
const GRADIENTS = {
  linear(how, wide, high) {
    const across = how.includes("right") - how.includes("left");
    const up = how.includes("top") - how.includes("bottom");
    const degrees = +(/(\S+)deg/.exec(how)?.[1] ?? 180);
    const angle = across || up ? Math.atan2(across * high, up * wide) : (degrees * Math.PI) / 180;
    const [sine, cosine] = [Math.sin(angle), Math.cos(angle)];
    const length = Math.abs(wide * sine) + Math.abs(high * cosine);
    return [length, (x, y) => (x - wide / 2) * sine - (y - high / 2) * cosine + length / 2];
  },

  radial(how, wide, high) {
    const [shape, centre = "50% 50%"] = how.split(/(?:^| )at /);
    const [left, top] = partsOf(centre, " ").map((part, at) => lengthOf(part, at ? high : wide));
    const sizes = partsOf(shape, " ").filter((part) => /\d/.test(part));
    const pick = shape.includes("closest") ? Math.min : Math.max;
    let radii = [pick(Math.abs(left), Math.abs(wide - left)), pick(Math.abs(top), Math.abs(high - top))];
    if (sizes.length) radii = sizes.map((part, at) => lengthOf(part, at ? high : wide));
    else if (shape.includes("circle")) radii = [shape.includes("side") ? pick(...radii) : Math.hypot(...radii)];
    else if (!shape.includes("side")) radii = radii.map((radius) => radius * Math.SQRT2);
    const [across, down = across] = radii;
    return [across, (x, y) => Math.hypot(x - left, ((y - top) * across) / down)];
  },
};

// The stops as [place, strength], in order, with the places that were left out filled in.
function stopsOf(parts, length, byLuminance) {
  const stops = parts.flatMap((part) => {
    const [ink, ...places] = partsOf(part, " ");
    if (!ink.match(COLOUR_IN_TEXT)) return [[lengthOf(ink, length), 0]]; // a hint, which can put off the change
    const [red, green, blue, alpha] = colour(ink);
    const strength = alpha * (byLuminance ? (0.2126 * red + 0.7152 * green + 0.0722 * blue) / 255 : 1);
    return places.length ? places.map((place) => [lengthOf(place, length), strength]) : [[undefined, strength]];
  });
  stops[0][0] ??= 0;
  stops.at(-1)[0] ??= length;
  for (let at = 1, next = 0; at < stops.length; at++) {
    while (next < at || stops[next][0] === undefined) next++;
    const before = stops[at - 1][0];
    stops[at][0] = Math.max(before, before + (stops[next][0] - before) / (next - at + 1));
  }
  return stops;
}

// One layer's strength at a point of its tile, or NaN.
function imageStrength(image, wide, high, byLuminance) {
  if (image === "none") return () => 0;
  const [, repeats, kind, inside] = /^(repeating-)?(linear|radial)-gradient\((.*)\)$/.exec(image) ?? [];
  if (!kind) return () => NaN;
  const parts = partsOf(inside, ",");
  const how = parts[0].match(COLOUR_IN_TEXT) ? "" : parts.shift();
  const [length, placeOf] = GRADIENTS[kind](how, wide, high);
  const stops = stopsOf(parts, length, byLuminance);
  const [first, last] = [stops[0][0], stops.at(-1)[0]];
  return (x, y) => {
    const place = repeats ? first + wrapped(placeOf(x, y) - first, last - first) : placeOf(x, y);
    if (Number.isNaN(place + last)) return NaN;
    const next = stops.findIndex(([each]) => each > place);
    if (next <= 0) return stops.at(next)[1];
    const [[from, weak], [to, strong]] = [stops[next - 1], stops[next]];
    return weak + ((strong - weak) * (place - from)) / (to - from);
  };
}

const wrapped = (value, period) => ((value % period) + period) % period;

class Mask {
  constructor(style, rect, scroller) {
    this.rect = rect;
    this.scroller = scroller; // the one that moves the mask along with its content
    const lists = ["Size", "Position", "Repeat", "Mode", "Composite", "Origin", "Clip"].map((name) =>
      partsOf(style[`mask${name}`], ","),
    );
    this.layers = partsOf(style.maskImage, ",")
      .map((image, at) => this.layer(image, ...lists.map((list) => list[at % list.length])))
      .reverse();
    this.isKnown = style.webkitMaskBoxImageSource === "none";
  }

  layer(image, size, position, repeat, mode, composite, origin, clip) {
    const whole = [this.rect.width, this.rect.height];
    const [sizes, places, repeats] = [size, position, repeat].map((value) => partsOf(value, " "));
    const axes = whole.map((room, at) => {
      const tile = /\d/.test(sizes[at] ?? "") ? lengthOf(sizes[at], room) : room;
      const start = lengthOf(places[at], room - tile);
      const once = /no-repeat|space/.test(repeats[at] ?? repeats[0]) || repeat === (at ? "repeat-x" : "repeat-y");
      return { tile, within: (place) => (once ? place - start : wrapped(place - start, tile)) };
    });
    const strength = imageStrength(image, axes[0].tile, axes[1].tile, mode === "luminance");
    const isPlain = origin === "border-box" && clip === "border-box";
    const at = (...point) => {
      const [x, y] = point.map((place, axis) => axes[axis].within(place));
      if (!isPlain) return NaN;
      return x >= 0 && x < axes[0].tile && y >= 0 && y < axes[1].tile ? strength(x, y) : 0;
    };
    return { at, onto: COMPOSITES[composite] ?? (() => NaN) };
  }

  strength(x, y) {
    const { rect, layers } = this;
    if (!this.isKnown || x < rect.left || x > rect.right || y < rect.top || y > rect.bottom) return 0;
    const own = layers.map((layer) => layer.at(x - rect.left, y - rect.top));
    return own.reduce((rest, top, at) => layers[at].onto(top, rest)) || 0;
  }

  over(area) {
    const strengths = SAMPLES.map(([across, down]) =>
      this.strength(area.left + (area.right - area.left) * across, area.top + (area.bottom - area.top) * down),
    );
    return strengths.sort((a, b) => a - b)[SAMPLES.length >> 1];
  }
}

// Whether the masks around this box leave too little of it, even once it has been scrolled to.
function isMasked(rect, look) {
  const { scroller } = look.place;
  const through = (mask) =>
    Math.max(mask.over(rect), scroller.moves && scroller !== mask.scroller ? mask.over(scroller.view) : 0);
  return look.masks.reduce((alpha, mask) => alpha * through(mask), look.alpha) < LEAST_ALPHA;
}

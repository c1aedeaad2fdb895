// Reading styles is most of a walk's time, and for most elements nothing sets those that could hide a text.
// The style sheets say which elements those are. They are read anew for each walk, since a script can change
// them without a sign, and whatever is not understood here makes every element's styles be read.

// The browser's own sheet sets none of DECISIVE for these, but through UNLIKE_THEIR_TAG.
const PLAIN_TAGS = new Set(
  "a article b blockquote code dd div dl dt em h1 h2 h3 h4 h5 h6 i li ol p section small span strong td th tr ul".split(" "),
);
const UNLIKE_THEIR_TAG = "[style], [hidden], [popover], [background], [bgcolor], [mathbackground], :fullscreen";
// All that Scene.enter reads before it finds that an element changes nothing, and a line through text.
const DECISIVE = /^(all|position)$|opacity|background-(color|image)|clip-path|filter|overflow-[xybi]|trans(form|late)|contain$|content-vis|mask|decoration-line|animation-name/;
const GROUPS = /^CSS(Media|Supports|LayerBlock|Container|StartingStyle)Rule$/;
const SELECTING_NOTHING = /^CSS(FontFace|Keyframes|Page|Property|CounterStyle|LayerStatement)Rule$/;
// Beyond these, asking the sheets takes longer than asking the elements.
const ELEMENTS_PER_RULE = 2;
const MOST_SELECTORS = 400;

function isDecisive(style) {
  for (let at = style.length; at--; ) if (DECISIVE.test(style.item(at))) return true;
  return false;
}

class Rules {
  selectors = [UNLIKE_THEIR_TAG];
  room = document.getElementsByTagName("*").length / ELEMENTS_PER_RULE;

  // Whether they were all understood. Within another rule, a selector does not stand alone.
  take(rules, isNested) {
    const { length } = rules;
    if ((this.room -= length) < 0) return false;
    for (let at = 0; at < length; at++) if (!this.takeOne(rules.item(at), isNested)) return false;
    return true;
  }

  takeOne(rule, isNested) {
    const kind = rule.constructor.name;
    if (kind === "CSSNestedDeclarations") return !isDecisive(rule.style);
    if (kind === "CSSImportRule") return !rule.styleSheet || this.take(rule.styleSheet.cssRules, false);
    if (kind !== "CSSStyleRule") return GROUPS.test(kind) ? this.take(rule.cssRules, isNested) : SELECTING_NOTHING.test(kind);
    if (isDecisive(rule.style)) {
      const { selectorText } = rule;
      if (isNested || /&|:scope/.test(selectorText) || this.selectors.push(selectorText) > MOST_SELECTORS) return false;
    }
    return this.take(rule.cssRules, true);
  }
}

// The elements that a rule, an attribute or an animation may have styled decisively; null if any could be.
function styledElements() {
  const rules = new Rules();
  try {
    const sheets = [...document.styleSheets, ...document.adoptedStyleSheets];
    if (!sheets.every((sheet) => rules.take(sheet.cssRules, false))) return null;
    const styled = new Set(document.querySelectorAll(rules.selectors.join()));
    for (const { effect } of document.getAnimations()) styled.add(effect?.target);
    return styled;
  } catch {
    return null; // another origin's sheet cannot be read
  }
}

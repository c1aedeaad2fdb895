// What can be acted on, what it is called, and its state.

// The host shortens what lies between these, after masking, so that no secret is cut in two.
const SHORT = "\x04";
const LONGER = "\x06";
const END = "\x05";
const LONGEST_NAME = 60; // where the host cuts
const MOST_OPTIONS = 25;
const ROLES = new Set([
  ..."button link checkbox radio switch tab menuitem menuitemcheckbox menuitemradio".split(" "),
  ..."option treeitem combobox textbox searchbox slider spinbutton".split(" "),
]);
const BUTTONS = new Set(["submit", "button", "reset", "image"]);
// Format and tag characters, and variation selectors. One joiner or selector between letters that need them stays.
const LETTER = String.raw`[^\0-\x7f\p{Default_Ignorable_Code_Point}]`;
const NEEDED = String.raw`(?<=${LETTER})(?:\ufe0f?[\u200c\u200d](?=${LETTER})|\ufe0f)|(?<=[\d#*])\ufe0f(?=\u20e3)`;
const UNSEEN = String.raw`[\p{Default_Ignorable_Code_Point}\0-\x08\x0e-\x1f\x7f-\x9f\ufff9-\ufffb]`;
const INVISIBLE = new RegExp(`(${NEEDED})|${UNSEEN}`, "gu");
const UNUSUAL = /[^\t\n\r -~\xa0-\xac\xae-\u02ff\u2010-\u2027]/;

function visibleText(text, drop) {
  if (UNUSUAL.test(text))
    text = text.replace(
      INVISIBLE,
      (found, needed) => (needed || found === "\xad" || drop?.("invisible characters", found), needed ?? ""),
    );
  // Page text must not pass for a ref.
  return text.includes("](") ? text.replaceAll("](", "]\\(") : text;
}

const flat = (text, drop) =>
  visibleText(text ?? "", drop)
    .replace(/\s+/g, " ")
    .trim();
const exact = (text, drop) => visibleText(text, drop).replaceAll("\n", "\\n").replace(/\s/g, " ");
const short = (text, mark = SHORT) => (text ? mark + text + END : "");

function roleOf(element, tag, style, { pointer: inPointer, control: inControl }) {
  if (tag === "input") return BUTTONS.has(element.type) ? "button" : element.type === "text" ? "textbox" : element.type;
  if (tag === "select" || tag === "button" || tag === "canvas") return tag;
  if (tag === "textarea") return "textbox";
  if (tag === "summary") return "button";
  if (element.hasAttributes()) {
    const role = element.getAttribute("role");
    if (ROLES.has(role)) return role;
    if (tag === "a" && element.hasAttribute("href")) return "link";
    if (tag === "a" && element.title) return "clickable"; // a script's link, such as a calendar's arrow
    if (element.isContentEditable && !element.parentElement?.isContentEditable) return "textbox";
    if (element.getAttribute("draggable") === "true") return "draggable";
    const responds = element.hasAttribute("onclick") || element.getAttribute("tabindex") === "0";
    if (responds && element.childElementCount < 3 && !element.querySelector("div, p, ul, table")) return "clickable";
  }
  // A picture that a style sheet puts in an empty element, such as the bin in a row that is itself clickable.
  if (!element.firstChild && tag !== "img" && !inControl && style.content.startsWith("url(")) return "icon";
  if (inPointer || (tag === "label" && element.control) || tag === "body" || tag === "html") return null;
  const { cursor } = style;
  return cursor === "pointer" ? "clickable" : cursor === "move" || cursor === "grab" ? "draggable" : null;
}

function labelText(label) {
  const parts = [...label.childNodes].filter((node) => !node.matches?.("select, textarea, input"));
  return parts.map((node) => (node.nodeType === Node.TEXT_NODE ? node.data : (node.innerText ?? ""))).join("");
}

// A button that draws a picture often keeps its name as text for screen readers.
function nameWithin(element) {
  const named = element.querySelector("[alt], [aria-label], [title], title");
  const name = named && (named.getAttribute("alt") || named.ariaLabel || named.getAttribute("title"));
  if (name || named?.localName === "title") return name || named.textContent;
  if (!element.matches("button, a, [role=button]")) return "";
  const drawn = element.querySelector("svg, img") || getComputedStyle(element).backgroundImage.includes("url(");
  return drawn ? element.innerText : "";
}

// Only for a control or an image that shows no text.
function nameOf(element, drop) {
  const isButton = BUTTONS.has(element.type) && element.localName === "input";
  const name = flat(
    (isButton && (element.value || element.alt || element.type)) ||
      (element.labels?.length && labelText(element.labels[0]).trim()) ||
      element.ariaLabelledByElements?.map((each) => each.textContent).join(" ") ||
      element.placeholder ||
      element.ariaLabel ||
      element.alt ||
      element.title ||
      nameWithin(element) ||
      element.getAttribute("name") ||
      /^url\("(?!data:).*\/([\w-]+)\.\w+"/.exec(getComputedStyle(element).content)?.[1],
    drop,
  );
  // Whole, since a secret that is cut in two would not be masked.
  if (name.length > LONGEST_NAME) drop("long names", name);
  return short(name);
}

const showsDots = (element, style) =>
  element.type === "password" || holdsSecret.has(element) || style.webkitTextSecurity !== "none";

function stateOf({ element, role, style }, name, legible, drop) {
  let state = "";
  const tag = element.localName;
  if (tag === "select") {
    const options = [...element.options].filter((each) => !each.hidden);
    const mark = element.multiple || element.size > 1 ? LONGER : SHORT; // a list box shows its options
    const label = (option, note) => short(flat(option.label, note).replaceAll("|", "\\|"), mark);
    const listed = options
      .slice(0, MOST_OPTIONS)
      .map((each) => label(each, drop))
      .join(" | ");
    const chosen = [...element.selectedOptions].map((each) => label(each)).join(", ");
    const more = options.length > MOST_OPTIONS ? ` | and ${options.length - MOST_OPTIONS} more` : "";
    if (legible) state = `${element.multiple ? " multiple" : ""} "${chosen}" of: ${listed}${more}`;
    else drop("unreadable values", element.textContent);
  } else if (tag === "input" || tag === "textarea") {
    if (role === "checkbox" || role === "radio")
      state = element.indeterminate ? " mixed" : element.checked ? " checked" : "";
    else if (role === "file")
      state = element.files.length ? ` "${short(flat([...element.files].map((file) => file.name).join(", ")))}"` : "";
    else if (showsDots(element, style)) state = element.value ? " filled" : "";
    else if (role !== "button" && element.value) {
      if (legible) state = ` "${short(exact(element.value, drop), LONGER)}"`;
      else drop("unreadable values", element.value);
    }
    const hint = element.value ? "" : flat(element.placeholder);
    if (hint && !name.includes(hint)) state += ` placeholder "${short(hint)}"`;
    if (role === "range") state += ` from ${+element.min || 0} to ${+(element.max || 100)}`;
    if (element.readOnly) state += " readonly";
    if (element.required) state += " required";
    if (element.matches(":user-invalid")) state += ` invalid: ${short(flat(element.validationMessage))}`;
  } else if (role !== "link") {
    if (element.ariaChecked === "true" || element.ariaPressed === "true") state += " checked";
    if (element.ariaSelected === "true") state += " selected";
    if (element.ariaValueNow) state += ` "${+element.ariaValueNow}"`;
    const expanded = tag === "summary" ? String(element.parentElement?.open) : element.ariaExpanded;
    if (expanded) state += expanded === "true" ? " expanded" : " collapsed";
  }
  return role !== "link" && isDisabled(element) ? `${state} disabled` : state;
}

const isDisabled = (element) => element.ariaDisabled === "true" || element.matches(":disabled");

// What can be acted on, what it is called, and its state.

// The host shortens what lies between these, after masking, so that no secret is cut in two.
const SHORT = "\x04";
const LONGER = "\x06";
const END = "\x05";
const MOST_OPTIONS = 25;
const ROLES = new Set("button link checkbox radio switch tab menuitem menuitemcheckbox menuitemradio option treeitem combobox textbox searchbox slider spinbutton".split(" "));
const BUTTONS = new Set(["submit", "button", "reset", "image"]);
// Format and tag characters, and variation selectors. One joiner or selector between letters that need them stays.
const INVISIBLE = /(?<=[^\0-\x7f\p{Default_Ignorable_Code_Point}])(\ufe0f?[\u200c\u200d](?=[^\0-\x7f\p{Default_Ignorable_Code_Point}])|\ufe0f)|[\p{Default_Ignorable_Code_Point}\0-\x08\x0e-\x1f\x7f-\x9f\ufff9-\ufffb]/gu;
const UNUSUAL = /[^\t\n\r -~\xa0-\xac\xae-\u02ff\u2010-\u2027]/;

function visibleText(text, drop) {
  if (UNUSUAL.test(text)) text = text.replace(INVISIBLE, (found, needed) => (needed || found === "\xad" || drop?.("invisible characters", found), needed ?? ""));
  // Page text must not pass for a ref.
  return text.includes("](") ? text.replaceAll("](", "]\\(") : text;
}

const flat = (text) => visibleText(text ?? "").replace(/\s+/g, " ").trim();
const short = (text, mark = SHORT) => (text ? mark + text + END : "");

function roleOf(element, style, inPointer) {
  const tag = element.localName;
  if (tag === "input") return BUTTONS.has(element.type) ? "button" : element.type === "text" ? "textbox" : element.type;
  if (tag === "select" || tag === "button" || tag === "canvas") return tag;
  if (tag === "textarea") return "textbox";
  if (tag === "summary") return "button";
  if (element.hasAttributes()) {
    const role = element.getAttribute("role");
    if (ROLES.has(role)) return role;
    if (tag === "a" && element.hasAttribute("href")) return "link";
    if (element.isContentEditable && !element.parentElement?.isContentEditable) return "textbox";
    if (element.getAttribute("draggable") === "true") return "draggable";
    const responds = element.hasAttribute("onclick") || element.getAttribute("tabindex") === "0";
    if (responds && element.childElementCount < 3 && !element.querySelector("div, p, ul, table")) return "clickable";
  }
  if (inPointer || (tag === "label" && element.control) || tag === "body" || tag === "html") return null;
  const { cursor } = style;
  return cursor === "pointer" ? "clickable" : cursor === "move" || cursor === "grab" ? "draggable" : null;
}

function labelText(label) {
  const parts = [...label.childNodes].filter((node) => !node.matches?.("select, textarea, input"));
  return parts.map((node) => (node.nodeType === Node.TEXT_NODE ? node.data : (node.innerText ?? ""))).join("");
}

// Only for a control or an image that shows no text.
function nameOf(element) {
  const named = element.ariaLabelledByElements?.map((each) => each.textContent).join(" ");
  const own = BUTTONS.has(element.type) && element.localName === "input" ? element.value || element.alt || element.type : "";
  const picture = () => element.querySelector("[alt], [aria-label], title");
  const label = element.labels?.length ? labelText(element.labels[0]) : "";
  const inner = () => picture()?.getAttribute("alt") ?? picture()?.ariaLabel ?? picture()?.textContent;
  return flat(own || label.trim() || named || element.ariaLabel || element.placeholder || element.alt || element.title || inner() || element.name);
}

function stateOf(element, role, legible) {
  let state = "";
  const tag = element.localName;
  if (tag === "select") {
    const options = [...element.options].filter((each) => !each.hidden);
    const listed = options.slice(0, MOST_OPTIONS).map((each) => short(flat(each.label))).join(" | ");
    const chosen = [...element.selectedOptions].map((each) => short(flat(each.label))).join(", ");
    const more = options.length > MOST_OPTIONS ? ` | and ${options.length - MOST_OPTIONS} more` : "";
    if (legible) state = `${element.multiple ? " multiple" : ""} "${chosen}" of: ${listed}${more}`;
  } else if (tag === "input" || tag === "textarea") {
    if (role === "checkbox" || role === "radio") state = element.indeterminate ? " mixed" : element.checked ? " checked" : "";
    else if (role === "file") state = element.files.length ? ` "${short(flat([...element.files].map((file) => file.name).join(", ")))}"` : "";
    else if (role === "password" || holdsSecret.has(element)) state = element.value ? " filled" : "";
    else if (role !== "button" && element.value && legible) state = ` "${short(flat(element.value), LONGER)}"`;
    if (role === "range") state += ` from ${+element.min || 0} to ${+element.max || 100}`;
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

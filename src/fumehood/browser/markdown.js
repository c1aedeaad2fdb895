// The rendered page as Markdown, in one walk.
(() => {
  const MOST_CHARACTERS = 8_000_000;
  const SKIPPED = new Set(["script", "style", "noscript", "template", "head", "option"]);
  const flat = (text) => text.replace(/\s+/g, " ").trim();
  const block = (text) => `\n\n${text}\n\n`;
  const tidy = (text) => text.replace(/ +/g, " ").replace(/ ?\n ?/g, "\n").replace(/\n{3,}/g, "\n\n").trim();

  function children(node) {
    const nodes = node.localName === "slot" ? node.assignedNodes({ flatten: true }) : (node.shadowRoot ?? node).childNodes;
    const visible = getComputedStyle(node).visibility === "visible";
    const folded = node.localName === "details" && !node.open;
    let text = "";
    for (const child of nodes) {
      if (child.nodeType === Node.ELEMENT_NODE) text += element(child);
      else if (child.nodeType === Node.TEXT_NODE && visible && !folded) text += child.data.replace(/[\s\0]+/g, " ");
    }
    return text;
  }

  // Indentation is written as NUL until the end, so that tidying leaves it alone.
  function listItem(node) {
    const marker = node.parentElement?.localName === "ol" ? "1. " : "- ";
    return `\n${marker}${tidy(children(node)).replace(/\n+/g, `\n${"\0".repeat(marker.length)}`)}`;
  }

  function table(node) {
    const shown = (each) => each.checkVisibility();
    const cell = (each) => flat(children(each)).replaceAll("|", "\\|");
    const rows = [...node.rows].filter(shown).map((row) => [...row.cells].filter(shown).map(cell));
    if (rows.length) rows.splice(1, 0, rows[0].map(() => "---"));
    const caption = node.caption ? block(children(node.caption)) : "";
    return caption + block(rows.map((cells) => `| ${cells.join(" | ")} |`).join("\n"));
  }

  function field(node) {
    if (["checkbox", "radio"].includes(node.type)) return node.checked ? " [x] " : " [ ] ";
    const value = node.type === "password" ? "" : (node.selectedOptions?.[0]?.text ?? node.value);
    return ` [${node.type}: ${flat(value || node.placeholder || "")}] `;
  }

  function element(node) {
    const tag = node.localName;
    const { display } = getComputedStyle(node);
    if (SKIPPED.has(tag) || (display !== "contents" && !node.checkVisibility({ opacityProperty: true }))) return "";
    if (tag === "br") return "\n";
    if (tag === "hr") return block("---");
    if (tag === "img") return node.alt ? `![${flat(node.alt)}]` : "";
    if (tag === "pre") return block(`\`\`\`\n${node.innerText.trimEnd().replaceAll(" ", "\0")}\n\`\`\``);
    if (tag === "li") return listItem(node);
    if (tag === "table" && !node.querySelector("table")) return table(node);
    if (["input", "textarea", "select"].includes(tag)) return field(node);
    if (tag === "iframe") return node.contentDocument?.body ? block(element(node.contentDocument.body)) : "";
    const text = children(node);
    if (!text.trim()) return text;
    if (/^h[1-6]$/.test(tag)) return block(`${"#".repeat(Number(tag[1]))} ${flat(text)}`);
    const inline = display.startsWith("inline") || display === "contents";
    let shown = text;
    if (tag === "a" && /^(https?|mailto):/.test(node.href)) shown = text.replace(/\S(.*\S)?/s, (label) => `[${flat(label)}](${node.href})`);
    else if (tag === "code") shown = `\`${text}\``;
    else if (tag === "button") shown = ` [button: ${flat(text)}] `;
    return inline ? shown : block(shown);
  }

  const text = tidy(element(document.body ?? document.documentElement)).replaceAll("\0", " ");
  return { url: location.href, title: document.title.toWellFormed(), text: text.slice(0, MOST_CHARACTERS).toWellFormed() };
})()

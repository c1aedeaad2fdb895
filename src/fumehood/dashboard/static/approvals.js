// A waiting approval: the same card above every page, and within the chat.

import { fileAddress, overview, post } from "./api.js";
import { button, draw, facts, h, icon, pill, toast } from "./dom.js";
import { bytes, sentence, ticking, titleOf } from "./format.js";

// A card that has just come, or taken another's place, must not catch a click that was meant for something else.
const DEAF_MILLISECONDS = 600;

function answers(approval) {
  const answer = (word, said) => async () => {
    await post(`runs/${approval.run}/approvals/${approval.id}`, { answer: word }).finally(overview.refresh);
    toast(said);
  };
  const buttons = [
    button("deny", [icon("close"), "Deny"], answer("no", "Denied")),
    approval.for_run && button("", "Approve for this run", answer("run", "Approved for the rest of the run")),
    button("approve", [icon("check"), "Approve"], answer("yes", "Approved, once")),
  ];
  const group = h("fieldset.answers", { disabled: true }, buttons);
  setTimeout(() => (group.disabled = false), DEAF_MILLISECONDS);
  return group;
}

function picture(approval, signal) {
  const image = h("img", { alt: "The page, just before the request" });
  fileAddress(approval.run, approval.screenshot, "image/png", signal).then((address) => (image.src = address), () => image.remove());
  return image;
}

export function approvalCard(approval, signal, ...beside) {
  const isHeader = ([name]) => name.startsWith("header ");
  const all = Object.entries(approval.fields);
  const fields = [...all.filter((each) => !isHeader(each)), ...all.filter(isHeader)];
  const unseen = approval.not_shown + (approval.body_size ? `; the body has ${bytes(approval.body_size)}` : "");
  return h(
    "article.approval",
    { tabindex: -1, "aria-label": "Approval" },
    h(
      ".asking",
      h("header", icon("alert"), h("strong", "Waiting for your approval"), beside),
      h("p.action", { tabindex: 0 }, approval.action),
      h("p.why", sentence(approval.reason), approval.page && `. From a page of ${approval.page}`, "."),
      approval.not_shown && h("p.unseen", `Not shown: ${unseen}.`),
      h(
        "footer",
        answers(approval),
        approval.expires && h("span.quiet", "Counts as no in ", ticking("until", approval.expires)),
        approval.queued > 0 && h("span.quiet", `${approval.queued} more like it`),
      ),
    ),
    fields.length > 0 && h(".fields", { tabindex: 0, role: "group", "aria-label": "What it would send" }, facts(fields)),
    approval.screenshot && picture(approval, signal),
  );
}

/** One card at a time, which stays until it is answered. The chat shows those of the run `inline.run` itself. */
export const inline = { run: null };

export function approvalBanner(element, signal) {
  const pager = h("span.pager");
  let shown = null;
  function show() {
    const all = overview.error ? [] : overview.now.approvals;
    document.title = all.length ? `(${all.length}) Approval waiting · fumehood` : "fumehood";
    const link = document.querySelector("link[rel=icon]");
    const address = `/static/icon${all.length ? "-waiting" : ""}.svg`;
    if (link.getAttribute("href") !== address) link.href = address;
    const waiting = all.filter((each) => each.run !== inline.run);
    const at = Math.max(waiting.findIndex((each) => each.id === shown?.id), 0);
    shown = waiting[at];
    const next = () => {
      shown = waiting[(at + 1) % waiting.length];
      show();
    };
    const place = `${at + 1} of ${waiting.length} · Next`;
    draw(pager, [at, waiting.map((each) => each.id)], () => waiting.length > 1 && button("small", place, next));
    draw(element, shown?.id ?? null, () => {
      if (!shown) return null;
      const run = overview.now.live.find((each) => each.id === shown.run) ?? { id: shown.run };
      // A tenant chooses its run's title, and could pass for the owner by that alone.
      const whose = run.tenant && run.tenant !== "default" && pill(`tenant ${run.tenant}`);
      return approvalCard(shown, signal, whose, h("a", { href: `#/runs/${run.id}` }, titleOf(run)), pager);
    });
  }
  overview.follow(signal, show);
}

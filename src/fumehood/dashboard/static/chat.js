// A conversation with the built-in agent, with its approvals where they arise.

import { every, get, overview, post } from "./api.js";
import { approvalCard, inline } from "./approvals.js";
import { button, command, draw, empty, failure, h, icon, pill, put } from "./dom.js";
import { sentence } from "./format.js";

const OUTCOMES = { yes: "Approved", run: "Approved for the run", covered: "Approved", no: "Denied" };

export const runnerLink = (address) =>
  /^http:\/\/[\w.-]*(localhost|127\.0\.0\.1):\d+\//.test(address ?? "") &&
  h("a.button", { href: address, target: "_blank", rel: "noopener noreferrer" }, "Open the runner page", icon("requests"));

function call({ tool, arguments: given = {} }) {
  const { code, ...rest } = given;
  const about = [given.service, given.operation, given.name, given.url].filter((each) => typeof each === "string").join(" ");
  const onTools = code ? "Save the tool" : given.name ? "Read the tool" : "List the saved tools";
  const doing = tool === "saved_tool" ? onTools : sentence(tool.replaceAll("_", " "));
  const summary = h("summary", icon("code"), h("strong", doing), h("code", about), pill("running", "wait"));
  return h("details.call", summary, code && h("pre", String(code)), Object.keys(rest).length > 0 && h("pre", JSON.stringify(rest, null, 2)));
}

/** Adds each event to `log`. A result goes into its call, and an outcome takes its approval's place. */
function transcript(log, signal) {
  const cards = new Map();
  let latest = null;
  const settle = (text, tone) => {
    latest?.querySelector(".pill").replaceWith(pill(text, tone));
    latest = null;
  };
  const kinds = {
    question: (event) => h("p.said.mine", event.text),
    text: (event) => h("p.said", event.text),
    answer: (event) => h("p.said", event.text),
    model: (event) => h("p.aside", `Model: ${event.text}`),
    closed: (event) => h("p.aside", `${sentence(event.text)}.`),
    call: (event) => (latest = call(event)),
    error: (event) => (settle("cut off"), h("p.said.bad", icon("alert"), sentence(event.text))),
    result(event) {
      latest?.append(h("pre", event.text));
      settle(...(event.failed ? ["failed", "bad"] : ["done", "good"]));
    },
    approval: ({ approval }) => cards.set(approval.id, approvalCard(approval, signal)).get(approval.id),
    approval_end({ approval, text }) {
      const word = OUTCOMES[text] ?? sentence(text);
      const line = h("p.settled", pill(word, word.startsWith("Approved") ? "good" : "bad"), h("code", approval.action));
      cards.get(approval.id)?.replaceWith(line);
    },
  };
  return (event) => log.append(kinds[event.type]?.(event) ?? "");
}

function welcome({ services, problem }) {
  if (problem) return empty("alert", "The chat cannot start", h("p", sentence(problem)));
  const reach = services.length ? `It can use ${services.join(", ")} and your saved tools` : "This folder's policy has no services, so it has only your saved tools";
  return empty("chat", "Ask about your services", h("p", `${reach}. Every call passes the gateway, and what needs your approval waits for it here.`));
}

export function chatPage(root, signal) {
  const [intro, log, working, links, go] = [h("div"), h(".log", { role: "log" }), h("p.aside.working", { hidden: true }, "Working"), h(".buttons"), h("span")];
  const scroller = h(".scroller", h(".column", intro, log, working));
  let [run, after, add, busy] = [null, 0, null, false];

  async function send() {
    if (busy || !field.value.trim()) return;
    await post("chat", { question: field.value });
    field.value = "";
    scroller.scrollTop = scroller.scrollHeight;
    refresh();
  }
  const sendButton = button("primary", "Send", send);
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    sendButton.click();
  };
  const field = h("textarea", { rows: 2, placeholder: "Ask a question", "aria-label": "Your question", maxlength: 32000, onkeydown });
  const doing = (path) => () => post(`chat/${path}`).then(refresh);

  async function ask() {
    const chat = await get("chat", { run: run ?? "", after });
    if (signal.aborted) return;
    if (chat.run !== run || !add) {
      [run, after, add] = [chat.run, 0, transcript(log, signal)];
      put(log);
    }
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
    chat.events.forEach(add);
    [after, busy, inline.run] = [chat.events.at(-1)?.seq ?? after, chat.busy, run];
    working.hidden = !busy || !!log.querySelector(".approval");
    if (chat.events.some((each) => each.type === "approval") || (atEnd && chat.events.length)) scroller.scrollTop = scroller.scrollHeight;
    draw(intro, [!run, chat.services, chat.problem], () => !run && welcome(chat));
    draw(go, busy, () => (busy ? button("danger", [icon("stop"), "Interrupt"], doing("interrupt")) : sendButton));
    draw(links, [run, chat.runner], () => run && [runnerLink(chat.runner), h("a.button", { href: `#/runs/${run}` }, "Timeline"), button("", "New chat", doing("close"))]);
  }

  function failed(error) {
    const elsewhere = empty("chat", "This dashboard is for one run", h("p", "For the chat, start one in the folder of your policy."), command("fumehood dashboard"));
    if (error.status === 404) draw(root, "none", () => elsewhere);
    else if (!add) draw(intro, error.message, () => failure(error));
  }

  root.classList.add("chat");
  put(root, h("header.heading.column", h("h1", "Chat"), links), scroller, h(".column", h(".composer.card", field, go)));
  const refresh = every(400, signal, ask, failed);
  signal.addEventListener("abort", () => {
    inline.run = null;
    overview.refresh();
  });
  field.focus();
}

// Numbers, times and states, in words.

import { h, pill } from "./dom.js";

export const number = (amount) => Math.round(amount).toLocaleString("en");

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function bytes(amount) {
  const power = Math.min(Math.floor(Math.log2(amount || 1) / 10), 4);
  return `${+(amount / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function seconds(amount) {
  const whole = Math.max(Math.floor(amount), 0);
  if (whole < 60) return `${whole} s`;
  const [large, small] = whole < 3600 ? ["min", "s"] : ["h", "min"];
  const units = whole < 3600 ? whole : Math.floor(whole / 60);
  return `${Math.floor(units / 60)} ${large}${units % 60 ? ` ${units % 60} ${small}` : ""}`;
}

export const lasted = (run) =>
  run.ended ? (run.ended - run.started < 10 ? `${(run.ended - run.started).toFixed(1)} s` : seconds(run.ended - run.started)) : ticking("since", run.started);

const TIME = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const clock = (text) => (Date.parse(text) ? TIME.format(Date.parse(text)) : "");

const TICKS = {
  since: (passed) => seconds(passed),
  until: (passed) => seconds(-passed),
  ago: (passed, at) => {
    if (passed > 86400) return DATE.format(at * 1000);
    return passed < 60 ? "just now" : `${seconds(passed).split(" ", 2).join(" ")} ago`;
  },
};

function tick(element) {
  const at = Number(element.dataset.at);
  const text = TICKS[element.dataset.tick](Date.now() / 1000 - at, at);
  if (element.textContent !== text) element.textContent = text;
  return element;
}

/** A time that keeps itself up to date, without a screen reader's reading each second out. */
export const ticking = (kind, at) =>
  tick(h("time", { "data-tick": kind, "data-at": at, "aria-live": "off", title: DATE.format(at * 1000) }));

setInterval(() => document.querySelectorAll("time[data-tick]").forEach(tick), 1000);

export const titleOf = (run) => run.title || `Run ${run.id}`;

export const folderOf = (run) => run.project?.split("/").pop();

export function statusOf(run) {
  if (run.waiting) return pill("Needs approval", "wait");
  if (run.silent) return pill("Not answering", "bad");
  if (run.driving) return pill("Waits for you", "wait");
  if (!run.ended) return pill("Live", "live");
  if (run.status === "finished") return run.exit_code ? pill(`Exit ${run.exit_code}`, "bad") : pill("Finished", "good");
  const words = { timeout: "Timed out", limit: "Hit a limit" };
  return pill(words[run.status] ?? sentence(run.status), run.status === "stopped" ? "" : "bad");
}

// srt as a library. Prints a median in seconds, or holds idle sandboxes until it is ended.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { SandboxManager } from "./.peers/node_modules/@anthropic-ai/sandbox-runtime/dist/index.js";

const [mode, file, count] = process.argv.slice(2);
const settings = JSON.parse(readFileSync(file));
const start = async (command) => spawn(await SandboxManager.wrapWithSandbox(command), { shell: true });

async function command() {
  const [code] = await once(await start("true"), "close");
  if (code) throw new Error(`exit code ${code}`);
}

async function life() {
  await SandboxManager.initialize(settings);
  await command();
  await SandboxManager.reset();
}

if (mode !== "life") await SandboxManager.initialize(settings);
if (mode === "idle") {
  for (let n = 0; n < count; n++) await once((await start("echo; exec cat")).stdout, "data");
  console.log("ready");
  process.stdin.on("end", () => process.exit()).resume();
} else {
  const times = [];
  for (let n = 0; n <= count; n++) {
    const started = performance.now();
    await (mode === "life" ? life : command)();
    times.push((performance.now() - started) / 1000);
  }
  console.log(times.slice(1).sort((a, b) => a - b)[count >> 1]);
  await SandboxManager.reset();
}

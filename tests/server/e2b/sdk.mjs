// E2B's own JavaScript SDKs, unmodified. Prints the name of each part that has passed.
import assert from "node:assert/strict";
import { createRequire } from "node:module";

const { Sandbox, CommandExitError, FileNotFoundError, TimeoutError } = createRequire(
  `${process.env.FUMEHOOD_TEST_E2B}/`,
)("@e2b/code-interpreter");
const sandbox = await Sandbox.create({ metadata: { who: "j s" }, envs: { GREETING: "hello" } });
const { commands, files, pty } = sandbox;

const parts = {
  async lifecycle() {
    await sandbox.setTimeout(600_000);
    assert.ok((await sandbox.getInfo()).endAt > Date.now() + 400_000);
    const found = await Sandbox.list({ query: { metadata: { who: "j s" } } }).nextItems();
    assert.deepEqual(found.map((each) => each.sandboxId), [sandbox.sandboxId]);
    assert.ok(await (await Sandbox.connect(sandbox.sandboxId)).isRunning());
    await assert.rejects(sandbox.pause(), /cannot pause/);
  },
  async commands() {
    assert.equal((await commands.run("echo $GREETING é")).stdout, "hello é\n");
    await assert.rejects(commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
    await assert.rejects(commands.run("sleep 600", { timeoutMs: 500 }), TimeoutError);
    const cat = await commands.run("cat", { background: true, stdin: true });
    assert.ok((await commands.list()).some((each) => each.pid === cat.pid));
    await commands.sendStdin(cat.pid, "in");
    await commands.closeStdin(cat.pid);
    assert.equal((await cat.wait()).stdout, "in");
    assert.ok(await (await commands.run("sleep 600", { background: true })).kill());
  },
  async terminal() {
    let shown = "";
    const terminal = await pty.create({ rows: 20, cols: 70, onData: (data) => (shown += Buffer.from(data)) });
    await pty.resize(terminal.pid, { rows: 33, cols: 99 });
    await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
    await terminal.wait();
    assert.match(shown, /33 99/);
  },
  async files() {
    await files.write("a/é.txt", "héllo");
    await files.write([{ path: "a/b/one", data: "1" }, { path: "a/two", data: new Uint8Array([0, 255]).buffer }]);
    assert.equal(await files.read("/home/user/a/é.txt"), "héllo");
    assert.deepEqual([...(await files.read("a/two", { format: "bytes" }))], [0, 255]);
    assert.deepEqual((await files.list("a")).map((each) => `${each.type} ${each.name}`), ["dir b", "file two", "file é.txt"]);
    assert.equal((await files.rename("a/b/one", "a/uno")).size, 1);
    assert.equal(await (await fetch(await sandbox.downloadUrl("a/uno"))).text(), "1");
    let tell;
    const told = new Promise((resolve) => (tell = resolve));
    const watch = await files.watchDir("a", tell);
    await files.remove("a/uno");
    assert.equal((await told).type, "remove");
    await watch.stop();
    await assert.rejects(files.read("a/uno"), FileNotFoundError);
  },
  async code() {
    await sandbox.runCode("x = 20");
    const done = await sandbox.runCode("print('a'); x + 1");
    assert.deepEqual([done.text, done.logs.stdout.join("")], ["21", "a\n"]);
    const context = await sandbox.createCodeContext();
    assert.equal((await sandbox.runCode("x", { context })).error.name, "NameError");
  },
  async ports() {
    await commands.run("python3 -m http.server 8000", { background: true });
    await commands.run("until curl -s localhost:8000; do sleep 0.05; done");
    const headers = {
      "E2b-Sandbox-Id": sandbox.sandboxId,
      "E2b-Sandbox-Port": "8000",
      "E2B-Traffic-Access-Token": sandbox.trafficAccessToken,
    };
    assert.equal(await (await fetch(`${process.env.E2B_SANDBOX_URL}/a/é.txt`, { headers })).text(), "héllo");
  },
  async network() {
    const status = async () => (await commands.run(`curl -so /dev/null -w '%{http_code}' ${process.argv[2]}`)).stdout;
    assert.equal(await status(), "200");
    await sandbox.updateNetwork({ denyOut: ["0.0.0.0/0"] });
    assert.equal(await status(), "403");
  },
  async kill() {
    await sandbox.kill();
    assert.equal(await sandbox.isRunning(), false);
  },
};
for (const [name, part] of Object.entries(parts)) {
  await part();
  console.log(name);
}

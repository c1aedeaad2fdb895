"""The SDK in one page. Run it in a project's folder; the project is not changed."""

from fumehood import Sandbox

with Sandbox(workspace=".") as box:
    box.files.write("site/index.html", "<h1>Hello</h1>")
    result = box.exec("wc -c site/index.html", timeout=60)
    print(result.exit_code, result.stdout)

    box.python("x = 20")
    print(box.python("x + 22").text)

    box.spawn("python3 -m http.server --directory site 8000")
    box.wait_for_port(8000)
    print(box.browser.open("http://localhost:8000").observe().text)

    print(box.changes().patch)
    box.discard()

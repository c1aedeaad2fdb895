"""Finds a function, asks a language server about it, and sees an edit at once. It needs pyright or ty on PATH."""

from fumehood import Sandbox

with Sandbox() as box:
    box.files.write("prices.py", "def net_price(gross: float) -> float:\n    return gross / 1.2\n")
    box.files.write("till.py", "from prices import net_price\n\nprint(net_price(12))\n")

    hit = box.search("net price")[0]
    print(f"{hit.path}:{hit.line}: {hit.text}")

    found = box.inspect(hit.path, hit.line, "net_price")
    print(found.type, [f"{each.path}:{each.line}" for each in found.usages])

    box.exec("sed -i 's/gross: float/gross: float, rate: float/' prices.py")
    for problem in box.inspect("till.py").diagnostics:
        print(f"{problem.path}:{problem.line}: {problem.severity}: {problem.message}")

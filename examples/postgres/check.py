"""Wrecks the database, looks at the app in the browser, and rolls back."""

from pathlib import Path

from fumehood import Policy, Sandbox

HERE = Path(__file__).parent


def check(policy):
    with Sandbox(policy, HERE) as box:
        seeded = box.snapshot()
        box.exec("psql -c 'DELETE FROM products'")
        page = box.browser.open("http://localhost:8000")
        print(page.observe().text)
        box.rollback(seeded)
        print(page.goto("http://localhost:8000").text)
    seeded.remove()


if __name__ == "__main__":
    check(Policy.load(HERE / "fumehood.toml"))

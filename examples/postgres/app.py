"""Lists what the shop has in stock."""

from html import escape
from wsgiref.simple_server import make_server

from pg8000.native import Connection


def app(environ, start_response):
    with Connection("agent", database="shop") as db:
        rows = db.run("SELECT name, stock FROM products ORDER BY name")
    start_response("200 OK", [("Content-Type", "text/html; charset=utf-8")])
    items = "".join(f"<li>{escape(name)}: {stock}" for name, stock in rows)
    return [f"<h1>In stock</h1><ul>{items}</ul>".encode()]


make_server("localhost", 8000, app).serve_forever()

"""A made-up marketplace on this machine, to try saved tools against. docs/saved-tools.md walks through it."""

import json
from datetime import date, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT, KEY = 8642, "made-up-seller-key"
# The product, and the spend and the revenue of each day.
CAMPAIGNS = {1: ("KETTLE", 400, 1000), 2: ("MUG", 50, 900), 3: ("KETTLE", 150, 375)}
PAGE = 2


def campaigns(asked):
    if asked["action"] == "list":
        listed = [{"id": number, "sku": sku} for number, (sku, _, _) in CAMPAIGNS.items()]
        end = asked.get("page", 1) * PAGE
        return {"campaigns": listed[end - PAGE : end], "has_next": end < len(listed)}
    _, spend, revenue = CAMPAIGNS[asked["id"]]
    first, last = date.fromisoformat(asked["from"]), date.fromisoformat(asked["to"])
    days = (first + timedelta(number) for number in range((last - first).days + 1))
    return {"days": [{"date": str(day), "spend": spend, "revenue": revenue} for day in days]}


def prices(asked):
    for each in asked["prices"]:
        print(f"{each['sku']} now costs {each['price']}", flush=True)
    return {"updated": True}


OPERATIONS = {
    "/v1/campaigns": (
        campaigns,
        '{"action": "list", "page"} or {"action": "statistics", "id", "from", "to"}',
    ),
    "/v1/products/prices": (prices, '{"prices": [{"sku", "price"}]}'),
}


def answer(path, key, asked):
    if key != KEY:
        return 401, {"error": "wrong key"}
    if path not in OPERATIONS:
        return 404, {"error": "no such operation"}
    operation, shape = OPERATIONS[path]
    try:
        return 200, operation(asked)
    except (KeyError, TypeError, ValueError) as problem:
        return 400, {"error": f"send {shape}", "cause": repr(problem)}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = answer(self.path, self.headers["Api-Key"], json.loads(body or "{}"))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", PORT), Handler) as server:
        print(f"The marketplace is at http://localhost:{PORT}", flush=True)
        server.serve_forever()

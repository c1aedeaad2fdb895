"""A small application for a model to start inside and click through."""

APP = """
import http.server, sys, urllib.parse
names = []
class Pages(http.server.BaseHTTPRequestHandler):
    def page(self, html):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(html.encode())
    def do_GET(self):
        form = '<form method=post><label>Name <input name=name></label><button>Sign</button></form>'
        self.page(form if self.path == "/book" else '<h1>Welcome</h1><a href="/book">Guest book</a>')
    def do_POST(self):
        names.extend(urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["name"])
        open("names.txt", "w").write("\\n".join(names) + "\\n")
        self.page(f"<p>Thank you, {names[-1]}</p>")
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Pages).serve_forever()
"""


def ref(text, name):
    """The ref of the control with this name, in an observation."""
    return text.split(f"[{name}](")[1].split(")")[0].split()[0]

"""FLightcase's own server or client, given its settings; or, given an address, the file store between them."""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FILES = {}


class Moderator(BaseHTTPRequestHandler):
    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(*((200, FILES[self.path]) if self.path in FILES else (404,)))

    def do_POST(self):
        """A form with one file. Slicing it out costs FLightcase less time than a general parser would."""
        form = self.rfile.read(int(self.headers["Content-Length"]))
        FILES[self.path] = form[form.index(b"\r\n\r\n") + 4 : form.rindex(b"\r\n--")]
        self.reply(200)


role, argument = sys.argv[1:]
if role == "moderator":
    ThreadingHTTPServer(("127.0.0.1", int(argument.rpartition(":")[2])), Moderator).serve_forever()
else:
    from FLightcase import client, server

    (server.server if role == "server" else client.client)(argument)

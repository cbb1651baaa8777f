cat > settings.json <<'END'
{
    "port": "80",
    "log": "/var/log/note/access.log",
}
END
cat > server.py <<'END'
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

settings = json.loads(Path(__file__).with_name("settings.json").read_text())
log, notes = open(settings["log"], "a", buffering=1), {}


class Notes(BaseHTTPRequestHandler):
    def do_PUT(self):
        notes[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def do_GET(self):
        self.send_response(200 if self.path in notes else 404)
        self.end_headers()
        self.wfile.write(notes.get(self.path, b""))

    def log_message(self, *_):
        print(self.command, self.path, file=log)


HTTPServer(("127.0.0.1", settings["port"]), Notes).serve_forever()
END

"""As much of MLflow's REST server as one run needs, on the loopback interface. It can fail."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RUN_ID = "a" * 32


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.mood = "up"  # Or "503", or "silent".
        self.failures = threading.Semaphore(0)  # Counts the requests that got no good answer.
        self.arrived, self.ended = threading.Event(), threading.Event()
        self.metrics, self.params, self.status = [], [], "RUNNING"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def steps(self, key):
        return [int(one["step"]) for one in self.metrics if one["key"] == key]

    def answer(self, path, body):
        self.metrics += body.get("metrics", [])
        self.params += body.get("params", [])
        self.status = body.get("status", self.status)
        if body.get("metrics"):
            self.arrived.set()
        info = {"run_id": RUN_ID, "experiment_id": "0", "status": self.status, "user_id": "me"}
        info |= {"start_time": 1, "lifecycle_stage": "active"}
        latest = list({one["key"]: one for one in self.metrics}.values())
        run = {"info": info, "data": {"metrics": latest, "params": self.params}}
        return {"run": run, "run_info": info} if "/runs/" in path else {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        mood = self.server.mood
        if mood != "up":
            self.server.failures.release()
        if mood == "silent":
            self.server.ended.wait()
            return
        down = {"error_code": "TEMPORARILY_UNAVAILABLE", "message": "503"}
        answer = json.dumps(self.server.answer(self.path, body) if mood == "up" else down).encode()
        self.send_response(200 if mood == "up" else 503)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass

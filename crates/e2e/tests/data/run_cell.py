"""Runs one cell in a new kernel of the Jupyter at a link, as a browser would, and prints its output."""

import json
import sys
import uuid
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import websocket

link, code = urlsplit(sys.argv[1]), sys.argv[2]
kernels = f"{link.netloc}/api/kernels"
start = Request(f"http://{kernels}?{link.query}", method="POST")
kernel = json.load(build_opener(ProxyHandler({})).open(start))["id"]
socket = websocket.create_connection(f"ws://{kernels}/{kernel}/channels?{link.query}", timeout=90)
header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
socket.send(json.dumps({**request, "content": {"code": code, "silent": False}}))
while (message := json.loads(socket.recv()))["msg_type"] not in ("stream", "error"):
    pass
print(message["content"]["text"], end="")

"""`layerline chat` against a client that always gives the answer in answer.md, and adds each request to asked.jsonl."""

import json
from contextlib import nullcontext
from pathlib import Path

from layerline.cli.flags.client import ClientFlags
from layerline.cli.main import main
from layerline.engine.requests.outputs import Piece


class ScriptedClient(nullcontext):
    def status(self):
        kinds = {"small": "completion", "embedder": "embedding", "big:latest": "completion"}
        facts = {"adapters": [], "ready": False, "state": "unloaded"}
        return {"models": [{"name": name, "capabilities": [kind], **facts} for name, kind in kinds.items()]}

    def stream(self, prompt, sampling, model, system, **options):
        with open("asked.jsonl", "a") as asked:
            print(json.dumps([model, system, [message["content"] for message in prompt]]), file=asked)
        text = Path("answer.md").read_text()
        yield from (Piece(text[start : start + 7]) for start in range(0, len(text), 7))


if __name__ == "__main__":
    ClientFlags.connect = lambda flags: ScriptedClient()
    main()

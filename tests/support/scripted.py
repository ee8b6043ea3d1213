"""`layerline`, with a model that says what a file tells it to: `scripted.py FILE ARGUMENTS...`.

It is for synthetic models, whose first 256 tokens are the bytes. The layers run and grammars bind, as ever.
"""

import json
import sys
from pathlib import Path


def program(script):
    """The file holds [cue, answer] pairs. The first whose cue is in the prompt applies."""
    return [sys.executable, "-P", __file__, str(script)]


def _main():
    from layerline.cli.main import main
    from layerline.engine.sampling.sampler import Sampler

    script, plain_start, plain_sample = Path(sys.argv.pop(1)), Sampler.__init__, Sampler.sample

    def start(self, sampling, prompt, answered=(), *rest, **named):
        plain_start(self, sampling, prompt, answered, *rest, **named)
        text = b"".join(bytes([token]) if token < 256 else b" w" for token in prompt).decode(errors="replace")
        answer = next(answer for cue, answer in json.loads(script.read_text()) if cue in text)
        self.script = list(answer.encode())[len(answered) :]

    def sample(self, logits):
        logits[self.script.pop(0) if self.script else max(self.pause_tokens, default=0)] += 1000
        return plain_sample(self, logits)

    Sampler.__init__, Sampler.sample, Sampler.sample_ranked = start, sample, lambda *_: None
    main()


if __name__ == "__main__":
    _main()

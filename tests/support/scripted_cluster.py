"""A scripted model on two stages, with a real chat template, behind HTTP."""

import json

from layerline.engine.files.synthetic.model import Shapes, write_synthetic
from layerline.engine.graph.formats import Q8_0

from support import scripted
from support.processes import eventually, free_address, pinned
from support.vocabularies import VECTORS


class ScriptedCluster:
    def __init__(self, processes, template, context, **settings):
        self.processes, self._script, address = processes, processes.folder / "script.json", free_address()
        shapes = Shapes(
            "qwen3",
            layers=2,
            width=32,
            heads=1,
            kv_heads=1,
            head_size=32,
            ffn_width=32,
            vocabulary=288,
            context=context,
        )
        write_synthetic(model := processes.folder / "scripted.gguf", shapes, Q8_0)
        settings |= {"name": "m", "context": context, "chat_template": str(VECTORS / f"{template}.jinja")}
        processes.coordinator(model, "--http", address, stages=pinned(a="0-0", b="1-1"), **settings)
        self.say("")
        processes.worker("a")
        processes.worker("b", program=scripted.program(self._script))
        processes.ready(stages=2)
        eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
        self.url = f"http://{address}"

    def say(self, answer, cued=()):
        """`cued` has (cue, answer) pairs that come first."""
        self._script.write_text(json.dumps([*cued, ("", answer)]))


def xml_call(name, **arguments):
    values = (value if isinstance(value, str) else json.dumps(value) for value in arguments.values())
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in zip(arguments, values, strict=True))
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"

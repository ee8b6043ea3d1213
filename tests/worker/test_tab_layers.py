"""Which layers a tab holds, and what it stores ahead. No GPU is needed."""

from types import SimpleNamespace

import pytest
from layerline.engine import Features
from layerline.engine.backends.device import Device
from layerline.engine.backends.webgpu.backend import WebGpuBackend
from layerline.engine.backends.webgpu.tuning import SOFTWARE
from layerline.engine.errors import BackendError
from layerline.engine.graph.batch import Limits
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.image_encoder import ImageEncoder
from layerline.engine.runtime.stage import Stage
from layerline.engine.runtime.tab_layers import declined_layers
from layerline.worker.tab.gpu import TabGpu
from layerline.worker.tab.layers import TabLayers
from layerline.worker.tab.link import Answer


class Browser:
    """In the place of the link to a tab."""

    def __init__(self, has_room=True):
        self.stored, self.asked, self._has_room = set(), [], has_room

    def ask(self, kind, data=b"", answer_bytes=0, digest=None, **fields):
        self.asked.append((kind, len(data)))
        if kind == "load" and self._has_room:
            self.stored.add(digest)
        return Answer(digest in self.stored, bytearray(answer_bytes))

    def tell(self, kind, **fields):
        pass


def tab_in(browser, binding_bytes=128 << 20):
    gpu = TabGpu(browser, SimpleNamespace(binding_bytes=binding_bytes, subgroups=False, f16=False, packed_dot=True))
    backend = WebGpuBackend(Device("webgpu", 0, "a GPU", 1 << 30), gpu, SOFTWARE)
    return backend, TabLayers(backend, gpu)


def seeing(encoders):
    return LoadedModel(encoders / "qwen3vl.gguf", Features(mmproj=str(encoders / "mmproj-qwen3vl.gguf")))


def test_layers_that_are_stored_ahead_are_not_sent_again(families, encoders):
    models = [seeing(encoders), *(LoadedModel(path) for path in sorted(families.glob("*.gguf")))]
    models = [model for model in models if not declined_layers(model.family)]
    assert len(models) > 10
    for model in models:
        (backend, layers), family = tab_in(browser := Browser()), model.family
        layers.store(family, range(family.layers), model.file)
        assert {kind for kind, _ in browser.asked} == {"recall", "load"}
        ahead, browser.asked = browser.asked, []
        Stage(family, range(family.layers), backend, model.file, Limits(8, 64, 32, 4, 4)).close()
        if family.projector:
            ImageEncoder(family.projector, backend, model.file).close()
        sent = [sum(size for kind, size in asked if kind == "load") for asked in (ahead, browser.asked)]
        assert sent[1] < sent[0] / 100, model.name  # some tables of rotations depend on the context


def test_nothing_more_is_sent_ahead_to_a_browser_whose_storage_is_full(tiny_model):
    model = LoadedModel(tiny_model)
    tab_in(browser := Browser(has_room=False))[1].store(model.family, range(6), model.file)
    assert [kind for kind, _ in browser.asked] == ["recall", "load"]


def test_the_first_layer_is_declined_exactly_when_the_encoder_does_not_fit_a_binding(encoders):
    model, outcomes = seeing(encoders), set()
    for binding_bytes in (2**power for power in range(19, 26)):
        backend, layers = tab_in(Browser(), binding_bytes)
        outcomes.add(declined := tuple(layers.declined(model.family)))
        if declined:
            with pytest.raises(BackendError, match="image_tokens"):
                ImageEncoder(model.family.projector, backend, model.file)
        else:
            ImageEncoder(model.family.projector, backend, model.file).close()
    assert outcomes == {(), (0,)}

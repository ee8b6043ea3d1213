"""Other tools' stores of models, laid out in a home folder of the test's own."""

import hashlib
import json


class Stores:
    def __init__(self, home, monkeypatch):
        """Has this process, and those that it starts, look there. Workers also map the coordinator's files."""
        self.home, self.ollama_root = home, home / "ollama"
        (self.ollama_root / "manifests").mkdir(parents=True)  # which keeps the system's store out
        self.hub_root, self.llama_root = home / "hub", home / "llama.cpp"
        places = {"HOME": home, "USERPROFILE": home, "OLLAMA_MODELS": self.ollama_root, "LLAMA_CACHE": self.llama_root}
        places |= {"HF_HUB_CACHE": self.hub_root, "LAYERLINE_CACHE_DIR": home / "cache"}
        for name, path in places.items():
            monkeypatch.setenv(name, str(path))
        monkeypatch.delenv("LAYERLINE_STORES")

    def blob(self, data):
        digest = hashlib.sha256(data).hexdigest()
        write(self.ollama_root / "blobs" / f"sha256-{digest}", data)
        return {"digest": f"sha256:{digest}", "size": len(data)}

    def manifest(self, **layers):
        kind = "application/vnd.ollama.image."
        listed = [{"mediaType": kind + name, **self.blob(data)} for name, data in layers.items()]
        return json.dumps({"schemaVersion": 2, "layers": listed}).encode()

    def ollama(self, name, model, under="manifests/registry.ollama.ai/library", **layers):
        """Each layer is bytes. Gives the model's blob."""
        write(self.ollama_root / under / name.replace(":", "/"), self.manifest(model=model, **layers))
        return self.ollama_root / "blobs" / f"sha256-{hashlib.sha256(model).hexdigest()}"

    def lm_studio(self, file, data):
        return write(self.home / ".lmstudio" / "models" / file, data)

    def hugging_face(self, repo, file, data, commit="a" * 40):
        root = self.hub_root / f"models--{repo.replace('/', '--')}"
        blob = write(root / "blobs" / hashlib.sha256(data).hexdigest(), data)
        write(root / "refs" / "main", commit.encode())
        (link := root / "snapshots" / commit / file).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
        return link

    def llama_cpp(self, repo, file, data, projector=None):
        prefix, manifest = repo.replace("/", "_"), {"ggufFile": {"rfilename": file}}
        if projector:
            manifest["mmprojFile"] = {"rfilename": "mmproj-model-f16.gguf"}
            write(self.llama_root / f"{prefix}_mmproj-model-f16.gguf", projector)
        write(self.llama_root / f"manifest={repo.replace('/', '=')}=latest.json", json.dumps(manifest).encode())
        return write(self.llama_root / f"{prefix}_{file}", data)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path

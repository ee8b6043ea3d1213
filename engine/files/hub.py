"""Downloads from the Hugging Face Hub, which shows its own progress bars."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download

from ..errors import ModelError

_WANTED = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "model*.safetensors"]


def download_safetensors(repo: str) -> Path:
    try:
        folder = Path(snapshot_download(repo, allow_patterns=_WANTED))
    except errors.GatedRepoError:
        raise ModelError(f"{repo} is gated: accept its terms on huggingface.co, then set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{repo} is neither a file here nor a model on the Hub: check the name, or set HF_TOKEN if it is private"
        ) from None
    except Exception as error:  # the Hub client passes on whatever its HTTP library raises
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot download {repo} ({reason}): check the name and the network") from None
    if not any(folder.glob("model*.safetensors")):
        raise ModelError(f"{repo} has no safetensors weights: download a .gguf file from it and give its path")
    return folder

"""Small random models with draft heads. golden/generate_draft_heads.py makes the files of the archive."""

from pathlib import Path

ARCHIVE = Path(__file__).parents[1] / "golden" / "draft_heads.tar.xz"
DRAFTS = 3  # the last so many tokens of the text are given to the head alone
INSIDE = "qwen35", "qwen35moe", "qwen3next", "glm4moe", "glm-4.7-flash", "glm-dsa", "glm5-next"
BESIDE = "qwen4exp", "deepseek4", "gemma4", "gemma4-small"  # NAME.gguf comes with mtp-NAME.gguf

# yaml-language-server: $schema=fleet.schema.json
# The smallest fleet file. Workers choose their own backends, and the coordinator chooses the split.
#   layerline coordinator --config configs/one-model.yaml
models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct

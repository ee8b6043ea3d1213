# yaml-language-server: $schema=fleet.schema.json
# A fixed split over two workers, started with --name desk and --name laptop. To try it on one machine:
#   layerline run smollm "Why is the sky blue?" --config configs/pinned-split.yaml
models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    name: smollm
    context: 4096
    stages:
      - {worker: desk, layers: 0-19}
      - {worker: laptop, layers: 20-29}
workers:
  - match: {name: laptop}
    backend: cpu
    threads: 2

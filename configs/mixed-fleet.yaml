# yaml-language-server: $schema=fleet.schema.json
# Many users on a mixed fleet. The first rule that matches a worker applies to it.
models:
  - source: HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0
    goal: throughput
    context: 8192
    cache_tokens: 65536
backends:
  prefer: [cuda, cpu]
workers:
  - match: {name: "gpu-*"}
    backend: cuda # a pin: a worker that cannot meet it stays out
  - match: {labels: {site: office}} # layerline worker --label site=office
    forbid: [cuda]
    memory: 4GiB

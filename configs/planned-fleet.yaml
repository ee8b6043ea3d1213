# yaml-language-server: $schema=fleet.schema.json
# Would it fit, and how fast would it be? Describe the machines, then: layerline plan --config configs/planned-fleet.yaml
models:
  - source: HuggingFaceTB/SmolLM2-360M-Instruct
    context: 8192
fleet:
  - {name: gaming-pc, backend: cuda, memory: 900MiB, speed: 300GB/s, host_memory: 16GiB}
  - {name: laptop, memory: 8GiB, speed: 50GB/s, latency_ms: 3}
  - {name: old-server, memory: 64GiB, speed: 20GB/s}

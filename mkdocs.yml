site_name: storage_core
site_description: The memory layer of a tensor library, without the tensor library

nav:
  - Getting started: index.md
  - With torch: torch.md
  - Memory: memory.md
  - Loading: loading.md
  - Saving: saving.md
  - Checkpoint formats: formats.md
  - Concepts: concepts.md
  - Streams: streams.md
  - Building an engine: engine.md
  - Exchange: exchange.md
  - Tracing: tracing.md
  - Processes and clusters: processes.md
  - CUDA and ROCm: cuda.md
  - Writing a backend: backends.md
  - Architecture: architecture.md
  - Performance: performance.md
  - Limits: limits.md
  - Troubleshooting: troubleshooting.md
  - API reference: api.md

theme:
  name: material
  font: false
  features: [content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_signature_annotations: true
            show_source: false

validation:
  omitted_files: warn
  anchors: warn

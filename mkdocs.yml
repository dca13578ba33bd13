site_name: jaxsparse
site_dir: build/site
use_directory_urls: false # So that the pages open from disk.
strict: true
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [wide.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [., bridge]
          options:
            extensions: [docs/reference.py]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "!^tree_"]
            inherited_members: [fuse, reset_rows, track_average, averaged, track_changes, take_changes, apply_changes]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start: index.md
  - tutorial.md
  - Frameworks:
      - frameworks/nnx.md
      - frameworks/equinox.md
      - frameworks/keras.md
      - torch.md
      - torch-layers.md
      - torchrec.md
      - frameworks/lightning.md
      - frameworks/transformers.md
  - Guides:
      - semantics.md
      - gradients.md
      - pooling.md
      - raw-ids.md
      - long-runs.md
      - optax.md
      - exact-adamw.md
      - scaling.md
      - gpu.md
  - Troubleshooting:
      - slow-steps.md
      - errors.md
  - api.md
  - performance.md
  - architecture.md

site_name: ppx_hooks
site_dir: build/site
use_directory_urls: false  # The pages then open from the disk, without a server.
strict: true
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: "*.py"
extra_css: [site.css]
hooks: [docs/site_hooks.py]
watch: [README.md, ppx_hooks]

theme:
  name: material
  font: false  # Nothing is fetched from elsewhere.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/site_hooks.py]
            filters:  # These members are for the toolkit's own layers.
              - "!^_"
              - "!^(take_data|shorten|sync_files|counted)$"
            group_by_category: false  # Methods and properties keep the order of the source.
            heading_level: 2
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - examples.md
  - glossary.md
  - How to:
      - how-to/lora.md
      - how-to/pretrain.md
      - how-to/dpo.md
      - how-to/embeddings.md
      - how-to/stages.md
      - how-to/on-policy.md
      - how-to/diffusion.md
      - how-to/spot.md
      - how-to/faster.md
      - how-to/predict.md
      - how-to/sweep.md
      - how-to/k-fold.md
      - how-to/from-lightning.md
      - how-to/from-hugging-face.md
      - ppe.md
      - migrating.md
  - Training:
      - handlers.md
      - trimming.md
      - predicting.md
      - learning-rate.md
      - modes.md
      - compiling.md
      - own-loop.md
  - Extensions:
      - extensions.md
      - triggers.md
      - writing-extensions.md
  - Long runs:
      - resuming.md
      - interruptions.md
      - checkpoints.md
      - recovery.md
      - object-storage.md
      - command.md
      - tracking.md
      - notebooks.md
  - Scale:
      - distribution.md
      - large-models.md
      - hardware.md
  - API:
      - api/index.md
      - api/extensions.md
      - api/triggers.md
      - api/metrics.md
      - api/streams.md
      - api/hooks.md
      - api/engine.md
  - Project:
      - benchmarks.md
      - architecture.md
      - CHANGELOG.md

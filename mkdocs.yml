site_name: funclip
docs_dir: .ci/site  # links to the README and the folders that the pages point into
site_dir: build/site
use_directory_urls: false  # so that the site opens from disk
strict: true
exclude_docs: __pycache__/
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }

theme: { name: material, font: false, features: [content.code.copy, navigation.sections] }
markdown_extensions: [pymdownx.superfences, { toc: { permalink: true, toc_depth: 3 } }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - docs/start.md
  - docs/debugging.md
  - docs/healing.md
  - docs/logs.md
  - docs/choosing.md
  - My stack: [docs/optax.md, docs/torch.md, docs/trainers.md, docs/mixed-precision.md]
  - Scale out: [docs/sharding.md, docs/large-models.md, docs/accelerators.md]
  - docs/per-example.md
  - Reference: [docs/api.md, docs/metrics.md, docs/checkpoints.md, docs/benchmarks.md, CHANGELOG.md]
  - docs/contributing.md

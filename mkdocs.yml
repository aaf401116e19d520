# The manual as a site: `mkdocs serve` shows it, and `mkdocs build` writes it to build/site.
site_name: factorgraph
site_description: Message passing on factor graphs, for inference, learning and control
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]

theme:
  name: material
  font: false # the default fonts would be fetched from another host
  features: [navigation.footer, navigation.sections, content.code.copy, search.highlight, toc.follow]
  palette:
    primary: blue grey
    accent: teal
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      separator: '[\s\-.,:()=]+' # so that "infer" finds fg.infer
  - mkdocstrings:
      handlers:
        python:
          paths: [build/installed] # written by the hooks
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            extensions: [docs/site_api.py]
            show_source: false

nav:
  - index.md
  - migrating.md
  - Models:
      - concepts.md
      - nodes.md
      - time-steps.md
      - coefficients.md
      - physical-models.md
      - switching.md
      - Nonlinear models: nonlinear.md
      - counts.md
  - Inference:
      - schedules.md
      - streaming.md
      - exact.md
      - approximate.md
      - gauss-newton.md
      - debugging.md
  - Learning:
      - learning.md
      - time-series.md
      - variational.md
  - Control:
      - control.md
      - constraints.md
      - uncertainty.md
      - mosaic.md
      - manifold-control.md
  - Files and scale:
      - storage.md
      - exchange.md
      - performance.md
      - dask.md
  - Your own code:
      - functions.md
      - extending.md
      - custom-schedules.md
      - architecture.md
  - Reference:
      - pitfalls.md
      - compatibility.md
      - api.md
      - changelog.md

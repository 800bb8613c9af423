site_name: crossfeed
site_description: Load data files into any training loop, with the same batches in each framework.
use_directory_urls: false
hooks: [scripts/docs_hooks.py]
extra_css: [style.css]

theme:
  name: material
  font: false # Web fonts would be fetched from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { default_lang: python }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 4 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # The source is parsed, so no framework need be installed.
            docstring_options: { warnings: false } # One entry of Args may name several parameters.
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 1000 # The browser wraps signatures.
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/episodes.md
      - guides/simulations.md
      - guides/weather.md
      - guides/volumes.md
      - guides/cells.md
      - guides/tokens.md
      - guides/images.md
      - guides/ultrasound.md
      - guides/own_dataset.md
      - guides/many_gpus.md
      - guides/resuming.md
      - guides/bottleneck.md
  - Formats:
      - formats/hdf5.md
      - formats/zarr.md
      - formats/numpy.md
      - formats/anndata.md
      - formats/images.md
      - formats/tfrecord.md
  - Topics:
      - topics/sources.md
      - topics/windows.md
      - topics/conventions.md
      - topics/batches.md
      - topics/steps.md
      - topics/files.md
      - topics/remote.md
      - topics/cli.md
      - topics/zea.md
      - topics/service.md
      - topics/stored_formats.md
  - Look up:
      - api.md
      - performance.md
      - architecture.md

not_in_nav: examples/

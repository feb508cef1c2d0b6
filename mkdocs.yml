site_name: ipijax
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            show_source: false
            show_bases: false
            separate_signature: true
            # Equinox modules take their fields as arguments, which no signature shows.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
nav:
  - Home: index.md
  - Learn:
      - tutorial.md
      - how-it-works.md
      - gallery.md
      - glossary.md
  - Design:
      - problems.md
      - constraints.md
      - real-loop.md
      - methods.md
      - verdict.md
      - sensitivities.md
      - export.md
      - devices.md
  - Logs:
      - logs.md
      - model-free.md
      - log-files.md
  - Reference:
      - api.md
      - benchmarks.md
      - paper.md
      - architecture.md

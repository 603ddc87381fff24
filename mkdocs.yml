site_name: GMBFormer
theme:
  name: readthedocs
  highlightjs: false # it would be loaded from a CDN
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  anchors: warn
markdown_extensions:
  - toc:
      # GitHub's anchors, so that links work in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
nav:
  - Overview: index.md
  - Tutorials: [analyst.md, researcher.md]
  - Guides:
      - dashboard.md
      - mapping.md
      - teaching.md
      - areas.md
      - models.md
      - training.md
      - ablations.md
      - comparing.md
      - memory.md
      - scaling.md
  - Reference: [cli.md, python.md, formats.md, method.md, speed.md, credits.md, changelog.md]
  - Development: [architecture.md, contributing.md]

# tools/build_docs.py gathers the pages, and supplies their folder and the navigation.
site_name: Systolic
site_description: A native PyTorch backend for Google's TPUs
use_directory_urls: false # So that the site also opens from the disk.
strict: true

validation:
  links:
    anchors: warn
    unrecognized_links: warn

theme:
  name: material
  font: false # The site fetches nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

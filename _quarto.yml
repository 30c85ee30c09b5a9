project:
  type: website

format:
  html:
    theme: [cosmo, site.scss]
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1000px
    html-math-method: mathml
    lightbox: true
    filters: [site.lua]

website:
  search: true
  navbar:
    background: primary
    right:
      - { text: Install, href: "index.ipynb#install" }
      - { text: API reference, href: reference.qmd }
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]

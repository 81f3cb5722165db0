site_name: dsrlhf
site_description: SFT, reward models, DPO, KTO and RL for language models, on DeepSpeed
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: mkdocs
  highlightjs: false # it would come from a CDN; the site loads nothing from other hosts

markdown_extensions:
  - toc:
      permalink: "#"

# With these, a broken link or anchor, or a page that the navigation lacks, fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here:
      - index.md
      - instructions.md
  - How to:
      - data.md
      - sft.md
      - preferences.md
      - rewards.md
      - rl.md
      - agents.md
      - own-agent.md
      - images.md
      - code.md
      - recipes.md
      - evaluation.md
      - report.md
      - scaling.md
      - experts.md
      - trl.md
      - verl.md
  - Reference:
      - settings.md
      - data-reference.md
      - training-reference.md
      - rewards-reference.md
      - agents-reference.md
      - evaluation-reference.md
      - trl-keys.md
      - verl-keys.md
      - runs.md
      - python.md
      - troubleshooting.md
      - results.md
  - How it works:
      - engine.md
      - guard.md
      - development.md
      - simulated-gpu.md

site_name: Moorage
site_description: An event-sourced session manager for GPU clusters
strict: true
use_directory_urls: false  # so that the site also opens from a folder, without a server
hooks: [tools/manual/mkdocs_hooks.py]

theme:
  name: material
  font: false  # The theme's own would be loaded from another host.
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.top]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# Only what a code host renders too.
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Getting started:
      - index.md
      - tutorial.md
      - installation.md
      - coming-from-slurm.md
      - coming-from-ray.md
  - Guides:
      - guides/functions.md
      - guides/commands.md
      - guides/environments.md
      - guides/files.md
      - guides/terminals.md
      - guides/queue.md
      - guides/suspension.md
      - guides/finding-jobs.md
      - guides/pipelines.md
      - guides/running-once.md
      - guides/code.md
      - guides/secrets.md
      - guides/nested-jobs.md
      - guides/resident-objects.md
      - guides/sessions.md
      - guides/services.md
      - guides/multi-gpu.md
      - guides/kernels.md
      - guides/chats.md
      - guides/serving.md
      - guides/engines.md
      - guides/openai-api.md
  - Concepts:
      - concepts/jobs.md
      - concepts/needs.md
      - concepts/scheduling.md
      - concepts/processes.md
      - concepts/usage.md
      - concepts/recovery.md
      - concepts/log.md
      - concepts/glossary.md
  - Operating:
      - operating/running.md
      - operating/hosts.md
      - operating/security.md
      - operating/tenants.md
      - operating/deploying.md
      - operating/autoscaling.md
      - operating/monitoring.md
      - operating/outages.md
      - operating/object-storage.md
      - operating/failover.md
      - operating/backups.md
      - operating/upgrades.md
      - operating/retention.md
      - operating/auditing.md
      - operating/chargeback.md
      - operating/verifying.md
      - operating/receipts.md
      - operating/simulating.md
  - Reference:
      - reference/sdk.md
      - reference/options.md
      - reference/needs.md
      - reference/values.md
      - reference/errors.md
      - reference/commands.md
      - reference/settings.md
      - reference/events.md
      - reference/kernels.md
      - reference/http.md
      - reference/limits.md
  - performance.md
  - Internals:
      - internals/architecture.md
      - internals/log-format.md
      - internals/scheduling.md
      - internals/testing.md
      - internals/adding-a-need.md
      - internals/adding-a-kind-of-job.md
      - internals/adding-an-engine.md

# `make docs` builds this site. It fetches no font, script or analytics from anywhere.
site_name: ckptreg
site_dir: build/site
use_directory_urls: false  # so that it also reads from disk
hooks: [tests/docs/site_hooks.py]
exclude_docs: __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # it would come from a CDN, so Pygments colours the code instead
  navigation_depth: 3

markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}
  - toc: {permalink: "#"}

extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial:
      - Writing a plugin: plugins.md
  - How-to guides:
      - Move a run:
          - Recipes: recipes.md
          - Step folders: step-folders.md
          - Layouts: layouts.md
          - Templates: templates.md
          - torchtitan: torchtitan.md
          - Models without a family: other-models.md
          - Checking and comparing: checking.md
      - Change a model:
          - Transforms: transforms.md
          - Changing the model: model-changes.md
          - LoRA adapters: lora.md
          - Averaging: averaging.md
          - Quantized weights: quantization.md
          - Releasing a model: releasing.md
      - Run it elsewhere:
          - From Python: library.md
          - In a running job: live.md
          - Object storage: object-storage.md
          - Many machines: clusters.md
      - Extend it:
          - Adding a trainer: adding-a-trainer.md
          - Adding a family: adding-a-family.md
          - Testing formats: testing.md
  - Reference:
      - Interfaces:
          - Command line: cli.md
          - JSON output: json.md
          - Python API: api.md
          - Plugin contract: contract.md
          - Toolkit: toolkit.md
      - Behaviour:
          - What survives: what-survives.md
          - Format options: format-options.md
          - Guarantees: guarantees.md
          - A source's files: sources.md
          - Optimizers: optimizers.md
          - Master weights: master-weights.md
          - Model families: architectures.md
          - Model variants: model-variants.md
      - Formats:
          - accelerate: formats/accelerate.md
          - dcp: formats/dcp.md
          - deepspeed: formats/deepspeed.md
          - deepspeed-universal: formats/deepspeed-universal.md
          - dtensor: formats/dtensor.md
          - fairscale: formats/fairscale.md
          - fsdp-full: formats/fsdp-full.md
          - gguf: formats/gguf.md
          - hf: formats/hf.md
          - hf-trainer: formats/hf-trainer.md
          - megatron: formats/megatron.md
          - metaseq: formats/metaseq.md
          - orbax: formats/orbax.md
          - peft: formats/peft.md
          - safetensors: formats/safetensors.md
          - sharded-tensor: formats/sharded-tensor.md
  - Internals:
      - Architecture: architecture.md
      - Performance: performance.md

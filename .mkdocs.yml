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
      - Your first ten minutes: tutorial/first-steps.md
      - Writing a plugin: tutorial/plugins.md
  - How-to guides:
      - Move a run:
          - Recipes: how-to/recipes.md
          - Step folders: how-to/step-folders.md
          - Layouts: how-to/layouts.md
          - Templates: how-to/templates.md
          - torchtitan: how-to/torchtitan.md
          - Models without a family: how-to/other-models.md
          - Checking and comparing: how-to/checking.md
      - Change a model:
          - Transforms: how-to/transforms.md
          - Changing the model: how-to/model-changes.md
          - LoRA adapters: how-to/lora.md
          - Averaging: how-to/averaging.md
          - Quantized weights: how-to/quantization.md
          - Releasing a model: how-to/releasing.md
      - Run it elsewhere:
          - From Python: how-to/library.md
          - In a running job: how-to/live.md
          - Object storage: how-to/object-storage.md
          - Many machines: how-to/clusters.md
      - Extend it:
          - Adding a trainer: how-to/adding-a-trainer.md
          - Adding a family: how-to/adding-a-family.md
          - Testing formats: how-to/testing.md
  - Reference:
      - Interfaces:
          - Command line: reference/cli.md
          - JSON output: reference/json.md
          - Python API: reference/api.md
          - Plugin contract: reference/contract.md
          - Toolkit: reference/toolkit.md
      - Behaviour:
          - What survives: reference/what-survives.md
          - Format options: reference/format-options.md
          - Guarantees: reference/guarantees.md
          - A source's files: reference/sources.md
          - Optimizers: reference/optimizers.md
          - Master weights: reference/master-weights.md
          - Model families: reference/architectures.md
          - Model variants: reference/model-variants.md
      - Formats:
          - accelerate: reference/formats/accelerate.md
          - dcp: reference/formats/dcp.md
          - deepspeed: reference/formats/deepspeed.md
          - deepspeed with stages, experts or tensor slices: reference/formats/deepspeed-parallel.md
          - deepspeed-universal: reference/formats/deepspeed-universal.md
          - diffusers: reference/formats/diffusers.md
          - dtensor: reference/formats/dtensor.md
          - fairscale: reference/formats/fairscale.md
          - fsdp-full: reference/formats/fsdp-full.md
          - gguf: reference/formats/gguf.md
          - hf: reference/formats/hf.md
          - hf-trainer: reference/formats/hf-trainer.md
          - megatron: reference/formats/megatron.md
          - megatron's legacy folders, fsdp_dtensor and remainders: reference/formats/megatron-other-forms.md
          - metaseq: reference/formats/metaseq.md
          - nanotron: reference/formats/nanotron.md
          - nemo: reference/formats/nemo.md
          - olmo-core: reference/formats/olmo-core.md
          - orbax: reference/formats/orbax.md
          - peft: reference/formats/peft.md
          - physicsnemo: reference/formats/physicsnemo.md
          - safetensors: reference/formats/safetensors.md
          - sharded-tensor: reference/formats/sharded-tensor.md
          - slime: reference/formats/slime.md
          - torchtune: reference/formats/torchtune.md
          - verl: reference/formats/verl.md
  - Internals:
      - Architecture: internals/architecture.md
      - Performance: internals/performance.md

# Teaches the model to work with the SAE of examples/topk_sae.py: `distcap adapt configs/adapt.yaml`.
output: runs/adapt
model:
  name: distilbert/distilgpt2
  splice: {site: resid_post.2, sae: runs/sae}
data:
  source: demo
  max_tokens: 16k
  validation_tokens: 4k
tokens:
  length: 128
adapt:
  layers: 3-5             # those after the splice
  lora_ranks: [16]
  lr: 1.0e-3              # far above the default, for so short a run
  batch_size: 4
  eval_every: 16

# What the SAE of examples/topk_sae.py costs the model. `distcap stats runs/splice` prints the result.
output: runs/splice
model:
  name: distilbert/distilgpt2
  splice: {site: resid_post.2, sae: runs/sae}
data:
  source: demo
  max_tokens: 8k
  validation_tokens: 8k   # as in sae.yaml, so these are sequences that the SAE never saw
tokens:
  length: 128
capture:
  hooks: [loss, base_loss, kl]

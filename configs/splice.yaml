# What the SAE of examples/topk_sae.py costs the model. `distcap stats runs/splice` prints the result.
output: runs/splice
model:
  name: distilbert/distilgpt2
  splice: {site: resid_post.2, sae: runs/sae}
data:
  source: demo
  max_tokens: 4k
  validation_tokens: 4k   # part of sae.yaml's validation split, so the SAE never saw them
tokens:
  length: 128
capture:
  hooks: [loss, base_loss, ablated_loss, kl]

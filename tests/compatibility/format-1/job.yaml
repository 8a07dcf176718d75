output: complete
model:
  name: model
data:
  source: notes/*.jsonl
  keep: [label]
  lanes: 2
  validation_tokens: 32
tokens:
  length: 16
  gzip_ratio: true
capture:
  positions: content
  hooks:
    - resid_post.0
    - {site: resid_post.1, store: float16}
    - {site: attn_out.0, store: bfloat16}
    - {site: mlp_hidden.0, store: int8}
    - {site: mlp_gate.0, store: sign}
    - {site: mlp_hidden.1, store: "topk:4"}
    - {site: logits, store: "topk:3"}
    - loss
shards:
  size: 42kB

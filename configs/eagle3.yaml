# Training data for an EAGLE-3 draft model: every token's rows, and a mask of what the model had to write.
#   distcap export runs/eagle3 --format speculators --to exports/eagle3      (or --format specforge)
output: runs/eagle3
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  source: examples/data/chats.jsonl
tokens:
  length: 2048
capture:
  hooks:
    - resid_post.1,14,-4    # both trainers' default: 1, L // 2 - 1 and L - 4, here of L = 30 blocks
    - resid_post.-1         # for speculators only
    - final_norm            # for SpecForge only
  mask: response
  store: bfloat16

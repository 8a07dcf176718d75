# Conversations through the model's chat template, keeping the rows of the assistant's turns.
output: runs/chat
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  source: examples/data/chats.jsonl
capture:
  hooks: [resid_post.14]
  positions: assistant

# The model answers each statement itself, and the rows of its answers are stored with their text.
output: runs/generation
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32          # in 16 bits, rounding can change a token
data:
  source: examples/data/statements.csv
  templates: {question: "Is this true? {statement}"}
  keep: label
tokens:
  chat: {user: question}
generation:
  max_new_tokens: 24
capture:
  hooks: [resid_post.14]
  positions: response

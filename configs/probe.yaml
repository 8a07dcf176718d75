# A probing set: one row a statement at every layer, with its label beside it.
output: runs/probe
model:
  name: distilbert/distilgpt2
data:
  source: examples/data/statements.csv
  column: statement
  keep: [label, topic]
  shuffle: false          # samples stay in the file's order
capture:
  hooks: ["resid_post.*"]
  positions: last

# A code corpus cut to one language. For a folder of source files, use
# {source: "src/**/*.c", text_unit: file} as the data section.
output: runs/code
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  source: examples/data/snippets.jsonl
  column: content
  where: {language: C}
  keep: [path]
tokens:
  length: 256
  mode: chunk             # no sequence mixes two files
  gzip_ratio: true
capture:
  hooks: [resid_post.14]
  positions: content

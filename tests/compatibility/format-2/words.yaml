output: complete/words
model:
  name: llama
  edits:
    - {site: resid_post.0, add: direction.npy, scale: 1.5, positions: response}
data:
  mix:
    - {name: text, weight: 1, source: text.jsonl}
    - {name: chat, weight: 2, source: prompts.jsonl}
  keep: word
  lanes: 2
  max_docs: 12
tokens:
  length: 32
generation:
  max_new_tokens: 4
  temperature: 0
capture:
  positions: response
  mask: prompt
  hooks:
    - {site: resid_post.1, name: reply}
    - {site: resid_post.1, name: word, positions: {match: word}, store: float16}
    - {site: mlp_out.2, name: peak, positions: "1:", pool: max}
    - {site: resid_post.2, name: latents, sae: sae}

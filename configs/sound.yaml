# For an SAE on speech: Whisper's encoder, with a row for each 20 ms that is not padding.
output: runs/sound
model:
  name: openai/whisper-tiny
data:
  source: recordings/     # wav, flac, mp3 or ogg, at any rate
tokens:
  mode: chunk             # a long recording becomes clips of 30 s
capture:
  hooks: [resid_post.2]
  positions: content

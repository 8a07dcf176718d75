"""Measure the bits per byte that a language model needs for gradients, beside gzip on the same bytes.

python examples/gradient_compression.py configs/gradients.yaml [key.path=value ...]
"""

import argparse
import gzip
import math

from transformers import AutoTokenizer

import distcap


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", help="a job with data.kind=bytes, the hex codec, and the loss hook")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    options = parser.parse_args(arguments)

    job = distcap.Job.from_file(options.job, options.overrides)
    if job.data.bytes.codec != "hex":
        parser.error("this example reads its bytes back from hex; leave data.bytes.codec out")
    distcap.run(job)
    sequences = list(distcap.load(job.output))

    # From the tokens and not the file, so that gzip too gets the bytes after data.bytes.preprocess.
    tokenizer = AutoTokenizer.from_pretrained(job.tokens.tokenizer or job.model.name)
    text = "".join(tokenizer.decode(sequence["tokens"], skip_special_tokens=True) for sequence in sequences)
    content = bytes.fromhex(text.replace(job.data.bytes.separator, ""))

    # An arithmetic coder that uses the model's predictions comes within a few bits of the summed loss.
    model_bits = sum(float(sequence["loss"].sum()) for sequence in sequences) / math.log(2)
    print(f"bits per byte, over {len(content):,} bytes")
    for name, bits in {"the model": model_bits, "gzip": 8 * len(gzip.compress(content))}.items():
        print(f"{name:12}{bits / len(content):7.3f}")


if __name__ == "__main__":
    main()

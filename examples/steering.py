"""Take a direction from two sets of prompts, steer with it, and print responses before and after.

python examples/steering.py [--scale 2.5] [--site resid_post.14]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import distcap

TOPICS = [
    "a garden",
    "the weather",
    "a train ride",
    "breakfast",
    "an old friend",
    "a new job",
    "music",
    "Monday",
]
QUESTIONS = ["Describe a walk in the park.", "Tell me about your day.", "What is a birthday party like?"]


def chats(questions):
    return [[{"role": "user", "content": question}] for question in questions]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--site", default="resid_post.14")
    parser.add_argument("--scale", type=float, default=2.5)
    options = parser.parse_args(arguments)

    def respond(questions, *edits):
        """With a row for each response: the mean over its tokens."""
        job = {"model": {"dtype": "float32", "edits": edits}, "generation": {"max_new_tokens": 32}}
        return distcap.capture(
            options.model, chats(questions), options.site, positions="response", pool="mean", **job
        )

    moods = ["gloomy, miserable and hopeless", "cheerful and happy"]
    asked = [f"Write a very {mood} sentence about {topic}." for mood in moods for topic in TOPICS]
    gloomy, cheerful = np.split(respond(asked).arrays(options.site), 2)

    with tempfile.TemporaryDirectory() as folder:
        direction = Path(folder, "direction.npy")
        np.save(direction, gloomy.mean(0) - cheerful.mean(0))
        edit = {"site": options.site, "add": direction, "scale": options.scale, "positions": "response"}
        for question, before, after in zip(
            QUESTIONS, respond(QUESTIONS), respond(QUESTIONS, edit), strict=True
        ):
            print(question)
            print(f"  before: {before['response']['text']!r}")
            print(f"  after:  {after['response']['text']!r}")


if __name__ == "__main__":
    main()

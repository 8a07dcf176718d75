"""`distcap adapt`, with every rank saving the adapter that it ends with as FOLDER/RANK.safetensors."""

import os
import sys

from safetensors.torch import save_file

from distcap.cli.app import run_as_program
from distcap.recipes.adapt.lora import Lora

if __name__ == "__main__":
    folder, remove = sys.argv.pop(1), Lora.remove

    def save_and_remove(lora):
        save_file(lora.weights, f"{folder}/{os.environ['RANK']}.safetensors")
        remove(lora)

    Lora.remove = save_and_remove
    run_as_program("adapt")

"""The launcher's entry point: `accelerate launch -m distcap.adapt JOB.yaml`."""

from distcap.cli.app import run_as_program

if __name__ == "__main__":
    run_as_program("adapt")

"""Runs contenders in turn, several times over, and compares their medians."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

ROUNDS = int(os.environ.get("ROUNDS", 3))


class Contender:
    def __init__(self, name, target, /, *, peer=False, choices=({},), **settings):
        """`choices` are the settings to try, such as batch sizes. The race uses the fastest."""
        self.name, self.choices, self.choice = name, choices, choices[0]
        python = os.environ["DISTCAP_PEERS_PYTHON"] if peer else sys.executable
        self._command = [python, "-m", "benchmarks.worker", target, json.dumps(settings)]
        self.results = []

    def __enter__(self):
        began = time.perf_counter()
        self._log = tempfile.TemporaryFile("w+")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(self._command, text=True, **pipes)
        self._reply()
        self._set_up_seconds = time.perf_counter() - began
        return self

    def __exit__(self, *error):
        self._process.communicate()
        self._log.close()

    def _reply(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        sys.exit(f"{self.name} failed:\n{self._log.read()[-3000:]}")

    def run(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        result = self._reply()
        return result | {"rate": result["amount"] / result["seconds"]}

    def tune(self, amount):
        self.run(amount=amount, **self.choice)  # Warms it up.
        if len(self.choices) > 1:
            self.choice = max(self.choices, key=lambda choice: self.run(amount=amount, **choice)["rate"])

    def median(self, field):
        return statistics.median(result.get(field, 0) for result in self.results)

    @property
    def rate(self):
        return self.median("rate")

    @property
    def start_up(self):
        return self._set_up_seconds + self.median("start_up")


def race(title, contenders, amount, trial_amount, unit="tokens", rounds=ROUNDS):
    print(f"\n{title}", flush=True)
    with ExitStack() as stack:
        for contender in contenders:
            stack.enter_context(contender).tune(trial_amount)
        for _ in range(rounds):
            for contender in contenders:
                contender.results.append(contender.run(amount=amount, **contender.choice))
    for contender in contenders:
        rates = [result["rate"] for result in contender.results]
        label = ", ".join([contender.name, *(f"{key} {value}" for key, value in contender.choice.items())])
        spread = f"({min(rates):,.0f} to {max(rates):,.0f})"
        print(
            f"  {label:<58}{contender.rate:>10,.0f} {unit}/s {spread:<26} start-up {contender.start_up:.1f} s"
        )


def judge(what, value, target, form="{:.2f} times", at_most=False):
    met = value <= target if at_most else value >= target
    bound = f"{'at most' if at_most else 'at least'} {form.format(target)}"
    print(f"  => {what}: {form.format(value)} (target {bound}: {'met' if met else 'MISSED'})", flush=True)

"""Ranks in processes of their own, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import sys

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.warm"])


class ForkedRank:
    """`distcap generate ARGUMENTS`. `prepare` is called first in the new process, and must pickle."""

    def __init__(self, arguments, log, env=None, prepare=None):
        self._log = log
        log.write_text("")
        details = (list(map(str, arguments)), log, os.environ | (env or {}), prepare)
        self._process = _FORKS.Process(target=_generate, args=details, daemon=True)
        self._process.start()

    @property
    def said(self):
        return self._log.read_text()

    def send(self, number):
        os.kill(self._process.pid, number)

    def wait(self):
        """The exit code, which is minus the signal's number after a kill."""
        self._process.join(180)
        hung = self._process.is_alive()
        self.kill()
        assert not hung, self.said
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()


def _generate(arguments, log, environment, prepare):
    from distcap.cli.app import run_as_program

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(log.parent)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if prepare:
        prepare()
    sys.argv[1:] = arguments
    run_as_program("generate")

"""`make soak`: churn pods under load, inject faults in a seeded order, and check the node after each."""

import argparse
import json
import os
import random
import shutil
import sys
import time
from pathlib import Path

from tests.faults import faults, invariants, memory, rig, sabotage
from tests.faults.churn import Churn
from tests.faults.load import Load
from tests.support.tools import tool
from tests.support.waiting import DEADLINE, until

CHURN_SECONDS = 1  # Before each fault, so that it meets pods in every stage of their lives.
SAMPLES_PER_FAULT = 3
SAMPLE_SECONDS = 4


class Soak:
    def __init__(self, site, seed):
        self.report = {"seed": seed, "faults": [], "memory": []}
        self._rig, self._random = site, random.Random(seed)
        self._churn = Churn(site, seed)
        self._faults = faults.Faults(site, self._churn, self._random)

    def run(self, names, seconds, prove):
        """Each fault once, and more for half of the time. Then one daemon has to last for the other half."""
        self._churn.start()
        self._load = Load(self._churn.steady, lambda: self._churn.passing)
        self._settle()
        self._load.reset()
        halfway = time.monotonic() + seconds / 2
        print(f"{'fault':26}{'requests':>9}{'failed':>8}{'longest silence':>17}{'took':>8}", flush=True)
        for count, name in enumerate(self._shuffled(names)):
            if count >= len(names) and time.monotonic() > halfway:
                break
            self._inject(name)
        if seconds:
            self._watch_memory(time.monotonic() + seconds / 2)
        self._churn.stop()
        ledger = self._churn.ledger
        until(lambda: set(ledger.started) <= self._churn.look(), "every Job to finish", 2 * DEADLINE)
        self._settle()
        self._load.stop()
        failures = self._load.tally()[1]
        assert not failures, f"requests failed after the last fault: {failures[:5]}"
        self.report["created"] = self._churn.created
        print(
            f"{self._churn.created['handlers']} handlers and {self._churn.created['jobs']} Jobs came and went"
        )
        if prove:
            self.report["planted"] = sabotage.findings(self._rig, self._churn)

    def _shuffled(self, names):
        while True:
            yield from self._random.sample(names, len(names))

    def _inject(self, name):
        time.sleep(CHURN_SECONDS)
        self.report["during"], began = name, time.monotonic()
        getattr(self._faults, name)()
        self._settle()
        took, (requests, failures, silence) = time.monotonic() - began, self._load.tally()
        self._load.reset()
        print(f"{name:26}{requests:9}{len(failures):8}{silence:15.2f} s{took:6.1f} s", flush=True)
        assert not (failures and name in faults.HARMLESS), f"requests failed: {failures[:5]}"
        wrong = [failure for failure in failures if ": 200 " in failure]
        assert not wrong, f"wrong answers: {wrong[:5]}"
        self._rig.forget_damage()
        self.report["faults"].append({"name": name, "requests": requests, "failed": len(failures)})

    def _settle(self):
        """Hold the churn until every check passes at once. Returns the node's size at that moment."""
        found = {}

        def sound():
            found.clear()
            found.update(invariants.broken(self._rig, self._churn))
            assert not found.keys() & {"jobs", "crashes"}, json.dumps(found, indent=2)  # No time mends these.
            time.sleep(0.2 if found else 0)  # Looking is costly, and the node needs the CPU.
            return not found

        with self._churn.paused:
            until(sound, lambda: f"the node to recover: {json.dumps(found, indent=2)}", 2 * DEADLINE)
            return memory.sample(self._rig)

    def _watch_memory(self, end):
        samples, watched = self.report["memory"], {self._rig.node.process.pid, *self._rig.workers()}
        created = self._churn.created.total()
        for name in self._shuffled(faults.HARMLESS):
            for _ in range(SAMPLES_PER_FAULT):
                time.sleep(SAMPLE_SECONDS)
                samples.append(self._settle())
            if time.monotonic() > end and len(samples) >= 8:
                break
            self._inject(name)
        self.report["during"] = "the memory check"
        assert watched == {self._rig.node.process.pid, *self._rig.workers()}, "a process was replaced"
        size, count = memory.ends(samples, "bytes"), memory.ends(samples, "descriptors")
        print(
            f"over {self._churn.created.total() - created} pods and {len(samples)} samples of one daemon: "
            f"memory {size[0] / 2**20:.1f} to {size[1] / 2**20:.1f} MiB, "
            f"{count[0]:.0f} to {count[1]:.0f} descriptors"
        )
        assert not memory.growth(samples), memory.growth(samples)


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=1, help="decides the faults' order, the damage and the pods"
    )
    parser.add_argument("--minutes", type=float, default=30, help="0 gives each fault once (default: 30)")
    parser.add_argument("--fault", action="append", choices=faults.NAMES, help="only this one; repeatable")
    parser.add_argument("--prove", action="store_true", help="at the end, plant leaks for the checks to find")
    parser.add_argument("--output", type=Path, help="a directory for report.json and the daemon's log")
    return parser.parse_args()


def main():
    arguments = parse()
    if os.getpid() != 1:
        if os.geteuid() != 0:
            return "The soak makes network, mount and PID namespaces, and so needs root."
        tool("etcd"), rig.guest()  # While there is still a network to fetch them from.
        os.execvp(rig.UNSHARE[0], [*rig.UNSHARE, sys.executable, "-m", "tests.faults.soak", *sys.argv[1:]])
    with rig.Rig() as site:
        soak = Soak(site.build(), arguments.seed)
        try:
            soak.run(arguments.fault or faults.NAMES, arguments.minutes * 60, arguments.prove)
        except AssertionError as error:
            print(site.node.log()[-6000:])
            return f"FAILED with seed {arguments.seed}, in {soak.report.get('during', 'the start')}: {error}"
        finally:
            if arguments.output:
                arguments.output.mkdir(parents=True, exist_ok=True)
                (arguments.output / "report.json").write_text(json.dumps(soak.report, indent=2))
                shutil.copy(site.node.log_file, arguments.output)
    print("Every check held.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

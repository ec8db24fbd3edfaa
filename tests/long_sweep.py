"""Sweeps every scenario over ever more schedules: python -m tests.long_sweep [INJECTIONS]"""

import sys
from itertools import count

from tests.support.scenarios import MORE_SCENARIOS, SCENARIOS
from trioagent.testing import sweep

if __name__ == "__main__":
    wanted, made = int(sys.argv[1]) if sys.argv[1:] else 200_000, 0
    for seed in count():
        made += sum(
            sweep(scenario, seeds=[seed]) for scenario in (SCENARIOS | MORE_SCENARIOS).values()
        )
        print(f"seed {seed}: {made:,} injections, no violation", flush=True)
        if made >= wanted:
            break

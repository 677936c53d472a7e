"""Runs random trials, and fails if a good point is further off than it promises."""

import argparse
import sys
import warnings

import numpy as np
from campaign import POINTS_PER_SYSTEM, fine_trial, trial
from derivative_trials import derivative_trial
from hard_trials import HARD_TRIALS
from open_trials import OPEN_TRIALS

TRIALS = {
    "stepped": trial,
    "fine": fine_trial,
    **HARD_TRIALS,
    **OPEN_TRIALS,
    "derivatives": derivative_trial,
}


def report(kind, outcomes):
    """Returns how many are wrong."""
    good, flagged = ([x for x in outcomes if x.is_good == wanted] for wanted in (True, False))
    wrong = [x for x in good if not x.true_error <= x.estimate]
    for x in wrong:
        print(f"{x.description}: off by {x.true_error:.1e}, where {x.estimate:.1e} is promised")
    ratios = np.percentile([x.true_error / x.estimate for x in good], [50, 99, 100])
    print(f"{kind}: {len(good):,} good points, of which {len(wrong)} are wrong")
    print("  true / promised error: median {:.2g}, 99% below {:.2g}, most {:.2g}".format(*ratios))
    if flagged:
        loosest = max(x.tolerance for x in flagged)
        where = f", at tolerances up to {loosest:.1e}" if loosest else ""
        print(f"  {len(flagged)} flagged or refused{where}")
    return len(wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(TRIALS)}; by default all")
    parser.add_argument("--points", type=int, default=1500, help="of each kind")
    parser.add_argument("--seed", type=int, default=0, help="of the first system")
    parser.add_argument("--backend", default="auto")
    options, wrong = parser.parse_args(), 0
    warnings.simplefilter("ignore", UserWarning)
    seeds = range(options.seed, options.seed + options.points // POINTS_PER_SYSTEM)
    for kind in options.kinds or TRIALS:
        wrong += report(kind, [x for seed in seeds for x in TRIALS[kind](seed, options.backend)])
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()

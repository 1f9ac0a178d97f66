"""Run a `steadygaze` command with one class of attack left out of the flag's fit: `without PGD export ...`."""

import sys
from dataclasses import replace

from steadygaze.cli.main import main
from steadygaze_training import size_profiles

if __name__ == "__main__":
    left_out, *words = sys.argv[1:]
    for name in ("SMALL", "LARGE"):
        profile = getattr(size_profiles, name)
        kept = tuple(attack for attack in profile.fit_attacks if type(attack).__name__ != left_out)
        setattr(size_profiles, name, replace(profile, fit_attacks=kept))
    main(words)

"""Windows and patches, beside the dataset class that each field uses today."""

import argparse
import importlib

from benchmarks.harness import isolated, print_machine, print_table

PARTS = "demonstrations", "simulations", "weather", "volumes"
HEADER = "Files", "Peer", "Its samples/s (workers)", "crossfeed", "× the peer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    print_machine("numpy", "h5py", "torch", "robomimic", "the_well", "xarray")
    for part in parser.parse_args().parts:
        rows = []
        for case in importlib.import_module(f"benchmarks.fields.{part}").CASES:
            ours, peers = isolated("fields.contest", "measure", part, case)
            for peer, (rate, workers) in peers.items():
                figures = f"{rate:,.0f} ({workers})", f"{ours:,.0f}", f"{ours / rate:.1f}"
                rows.append([case, peer, *figures])
        print_table(HEADER, rows)


if __name__ == "__main__":
    main()

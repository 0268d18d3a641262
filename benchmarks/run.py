"""Time mcicjm, and JMbayes2 too where R has it installed. Run nothing else meanwhile."""

import argparse
import importlib
import sys

import pandas as pd

PARTS = ["fits", "features", "calls", "scaling"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
parser.add_argument("--only", nargs="+", help="the cases, features, calls or sizes to keep")
options = parser.parse_args()

for part in options.parts:
    module, rows = importlib.import_module(part), []
    for row in module.run(options.seeds, options.only):
        print(row, file=sys.stderr)
        rows.append(row)
    print(f"\n{module.__doc__.splitlines()[0]}\n")
    print(pd.DataFrame(rows).to_string(index=False, na_rep="", float_format="{:.4g}".format))

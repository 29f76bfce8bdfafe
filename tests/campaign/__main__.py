import argparse
import re
import sys
from collections import Counter
from multiprocessing import Pool

from tests.campaign import trials
from tests.campaign.stories import STORIES
from tests.lab import why_not

parser = argparse.ArgumentParser(prog="tests.campaign")
parser.add_argument("stories", nargs="*", help=f"among {', '.join(STORIES)} (default: all)")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--cuts", type=int, default=5, help="power cuts of each kind for each change")
parser.add_argument("--match", default="", help="only the blows that match this regular expression")
options = parser.parse_args()


def chosen(blows, _):
    return [blow for blow in blows if re.search(options.match, str(blow))]


def tell(name):
    outcomes = []
    for outcome in trials.run(name, options.seed, options.cuts, chosen):
        word = "FAILED" if outcome.problem else "ok" if outcome.struck else "not reached"
        print(f"{word:12}{outcome.leg}: {outcome.blow}\n{outcome.problem}".strip(), flush=True)
        outcomes.append(outcome)
    return outcomes


def main():
    if unknown := set(options.stories) - STORIES.keys():
        parser.error(f"there is no story {min(unknown)}")
    if reason := why_not():
        return f"the campaign needs the lab, but {reason}"
    with Pool(4) as pool:
        outcomes = [each for told in pool.imap(tell, options.stories or STORIES) for each in told]
        pool.close()  # Or leaving the block would interrupt the idle workers, noisily.
        pool.join()
    print(f"\n{'':24}{'kills':>8}{'cuts':>8}{'in dpkg':>9}{'failed':>8}")
    for leg in (*dict.fromkeys(each.leg for each in outcomes), "all"):
        runs = [each for each in outcomes if leg in ("all", each.leg) and (each.struck or each.problem)]
        cuts = sum(isinstance(each.blow, trials.Cut) for each in runs)
        in_dpkg, failed = sum(each.in_dpkg for each in runs), sum(bool(each.problem) for each in runs)
        print(f"{leg:24}{len(runs) - cuts:8}{cuts:8}{in_dpkg:9}{failed:8}")
    # A cut may fall between two of dpkg's calls, but not every time.
    aimed = Counter(each.leg for each in runs if isinstance(each.blow, trials.Cut) and each.blow.dpkg_bytes)
    hit = {each.leg for each in runs if each.in_dpkg}
    if missed := [leg for leg, count in aimed.items() if count > 2 and leg not in hit]:
        return f"no power cut interrupted dpkg in: {', '.join(missed)}"
    # A few points depend on the order of steps that run side by side. Many would mean a broken saboteur.
    return int(any(each.problem for each in outcomes) or len(runs) <= 0.9 * len(outcomes))


if __name__ == "__main__":
    sys.exit(main())

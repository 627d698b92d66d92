"""Trains real models with and without gradblame, and compares its findings with the program's own check."""

import sys
from collections import Counter

import runs


def verdict(plain, recorded):
    if plain["status"] != 0:
        return "fails without gradblame"
    if recorded["status"] != 0:
        return "crash"
    if recorded["weights"] != plain["weights"]:
        return "changed result"
    if recorded["not_judged"]:
        return "not judged"
    blamed = {name for finding in recorded["problems"] for name in finding["parameters"]}
    if blamed - set(plain["unused"]) or any(each["kind"] != "unused-parameter" for each in recorded["problems"]):
        return "false alarm"
    if blamed != set(plain["unused"]):
        return "missed"
    return "real unused parameters" if blamed else "clean"


def main():
    folder = runs.options(__doc__).parse_args().folder
    verdicts = Counter()
    with runs.warm_python():
        architectures, frameworks = runs.models(folder)
        for model in architectures + frameworks:
            ranks = 2 if model in frameworks else 1
            plain = runs.plain_run(folder, model, ranks)
            recorded = runs.run(folder / model / "recorded", {"model": model}, recorded=True, ranks=ranks)
            verdicts[outcome := verdict(plain, recorded)] += 1
            print(f"{model}: {outcome} {recorded.get('error', '')[:200]}", flush=True)
            for finding in recorded.get("problems", ()):
                print(f"    {finding['message']}: {runs.brief(finding)}")
    print(f"{len(architectures)} architectures and {len(frameworks)} framework loops: {dict(verdicts)}")
    return int(bool(verdicts.keys() - {"clean", "real unused parameters"}))


if __name__ == "__main__":
    sys.exit(main())

name: gradients
on: [push, pull_request]

jobs:
  check:
    runs-on: ubuntu-latest
    permissions:
      contents: read
      security-events: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The wheel is the one that gradblame's `make wheel` builds.
      - run: pip install -r requirements.txt wheels/gradblame-*.whl
      # The recorder is compiled once for each torch, which takes about a minute.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/gradblame
          key: gradblame-${{ hashFiles('requirements.txt', 'wheels/*') }}
      - run: gradblame run --check --steps 5 -- python train.py

      # Optional: code scanning, and the page for whoever has to mend it.
      - if: ${{ !cancelled() }}
        run: gradblame check --format sarif -o gradblame.sarif
      - if: ${{ !cancelled() }}
        uses: github/codeql-action/upload-sarif@v3
        with:
          sarif_file: gradblame.sarif
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: gradblame
          path: gradblame-out

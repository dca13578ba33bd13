name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones this checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - run: |
          export ARM_SOURCES=$RUNNER_TEMP/arm.list
          echo "deb http://ports.ubuntu.com/ubuntu-ports $(lsb_release -cs) main" > "$ARM_SOURCES"
          .ci/run

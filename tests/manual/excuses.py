"""The commands of the manual that this test does not run."""

BUILD = "It builds the project, as .ci/run does"
EXAMPLES = "examples/check runs it"

# The page, how the command starts, and why.
EXCUSES = [
    ("README.md", "cargo ", BUILD),
    ("docs/quick-start.md", "cargo install ", "scripts/check-install runs it"),
    ("docs/benchmarks.md", "scripts/broker install ", ".ci/run runs it"),
    ("docs/benchmarks.md", "cargo bench ", "It takes an hour"),
    ("docs/clients.md", "examples/run ", EXAMPLES),
    ("docs/deploying.md", "docker ", "It needs a Docker engine"),
    ("docs/deploying.md", "helm ", "It needs a cluster; deploy/check installs the chart in one"),
    ("docs/load-testing.md", "go install ", EXAMPLES),
    ("docs/load-testing.md", "ghz ", EXAMPLES),
    ("docs/testing.md", "cargo ", BUILD),
    ("docs/testing.md", "TRIGGERD_SCHEDULES=", BUILD),
    ("docs/testing.md", "TRIGGERD_FUZZ_SCALE=", BUILD),
    ("docs/testing.md", "TRIGGERD_TEST_ARCHIVE=", "It makes the fixture of a new format"),
    ("docs/testing.md", "deploy/check ", ".ci/run runs it"),
    ("docs/testing.md", "npm ", "It needs Chromium; .ci/run runs the lint and the tests"),
    ("docs/testing.md", "scripts/broker install ", ".ci/run runs it"),
    ("docs/testing.md", "scripts/check-", "It runs this test"),
    ("docs/testing.md", "scripts/generate-reference ", "scripts/check-manual runs it"),
]


def is_excused(page, command):
    return any(page == name and command.startswith(start) for name, start, _ in EXCUSES)

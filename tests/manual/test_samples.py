"""The blocks that are no commands."""

import json
import shlex

import pytest
import yaml

from manual import PAGES, blocks

CHECKED = {"sh", "yaml", "json", "cel"}
UNCHECKED = {"text", "sql", "go", "java", "python", "rust", "typescript"}
NO_MATCH = 3


def each(language):
    return pytest.mark.parametrize("block", blocks(language), ids=lambda block: block.place)


def test_no_block_escapes_by_its_language():
    every = (block for page in PAGES.values() for block in page.blocks)
    assert not [block.place for block in every if block.language not in CHECKED | UNCHECKED]


@each("yaml")
def test_the_server_takes_the_yaml(block, desk):
    content = yaml.safe_load(block.text)
    is_helm_values = "config" in content
    desk.write("sample.yaml", json.dumps(content["config"]) if is_helm_values else block.text)
    is_one_definition = "name" in content
    if not is_one_definition:
        desk.provide_secrets(block.text)
        desk.run("triggerd serve --check --config sample.yaml")
    if is_one_definition or content.keys() <= {"triggers", "consumers"}:
        desk.write("server.yaml", 'connections: {central: {url: "triggerd://127.0.0.1:7430"}}')
        desk.start("triggerd serve --config server.yaml")
        desk.run("triggerd apply --dry-run -f sample.yaml")


@each("cel")
def test_each_filter_compiles(block, desk):
    for line in block.text.splitlines():
        trial = desk.attempt(f"triggerd test filter --body {{}} {shlex.quote(line)}")
        assert trial.wait() in (0, NO_MATCH), str(trial)


@each("json")
def test_the_json_is_well_formed(block):
    assert json.loads(block.text)

"""Types each page's commands, in order. docs/testing.md tells what a page can say of them."""

import re

import pytest

from desk import eventually
from excuses import EXCUSES, is_excused
from manual import PAGES
from scenes import SCENES, Scene

WITH_COMMANDS = {page.name: page for page in PAGES.values() if page.written_in("sh")}


def commands(page):
    return [command for block in page.written_in("sh") for command in block.commands()]


@pytest.mark.parametrize("name", WITH_COMMANDS)
def test_the_commands_do_what_the_page_says(name, desk):
    page, scene = WITH_COMMANDS[name], SCENES.get(name, Scene())
    scene.set_up(page, desk)
    for block in page.written_in("sh"):
        typed = [
            type_in(command, scene, desk)
            for command in block.commands()
            if not is_excused(name, command)
        ]
        await_output(block, typed)
    for result in scene.results:
        desk.wait_for(result)
    desk.interrupt_all()


def type_in(command, scene, desk):
    for start, condition in scene.waits.items():
        if command.startswith(start):
            desk.wait_for(condition)
    for placeholder, lookup in scene.placeholders.items():
        if placeholder in command:
            command = command.replace(placeholder, desk.run(lookup).output().strip())
    if re.search(r"#.*\buntil Ctrl-C", command):
        return desk.start(command)
    stated = re.search(r"#.*\bexits (\d+)", command)
    return desk.run(command, int(stated[1]) if stated else 0)


def await_output(block, processes):
    def printed():
        return "\n".join(process.output() for process in processes)

    failure = f"{block.place} shows\n{block.shown}but its commands print\n"
    eventually(lambda: shows(block.shown, printed()), lambda: failure + printed())


def shows(shown, printed):
    """Each line is printed, in this order. Spacing is free, and `…` stands for any text."""
    lines = (" ".join(line.split()) for line in printed.splitlines())
    wanted = (" ".join(line.split()).split("…") for line in shown.splitlines())
    patterns = (".*".join(map(re.escape, parts)) for parts in wanted)
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


def test_output_must_have_the_shown_lines_in_order():
    assert shows("a  b\n… d", "a b\nx\nc c d")
    assert not shows("a\nb", "b\na")
    assert not shows("a", "ab")


def test_every_excuse_and_scene_is_still_needed():
    assert SCENES.keys() <= WITH_COMMANDS.keys()
    for name, start, _ in EXCUSES:
        assert any(it.startswith(start) for it in commands(WITH_COMMANDS[name])), (name, start)

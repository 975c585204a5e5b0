from manual import PAGES
from reference import ROOT


def test_every_link_leads_to_a_file_and_its_heading():
    broken = [
        f"{page.name}: {link}"
        for page in PAGES.values()
        for link, file, anchor in page.local_links()
        if not (file.exists() and file.is_relative_to(ROOT))
        or (anchor and not (file in PAGES and anchor in PAGES[file].anchors))
    ]
    assert not broken, "\n".join(broken)


def test_every_page_can_be_reached_from_the_readme():
    unreached, reached = dict(PAGES), [ROOT / "README.md"]
    while reached:
        if page := unreached.pop(reached.pop(), None):
            reached += (file for _, file, _ in page.local_links())
    assert not [page.name for page in unreached.values()]

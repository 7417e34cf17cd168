import pytest

from broker.testing import calls, says
from broker.tools.skills import load_skills
from tests.support import submit


def write_skill(folder, name, head):
    (folder / name).mkdir(parents=True)
    (folder / name / "SKILL.md").write_bytes(head if isinstance(head, bytes) else f"---\n{head}\n---\nSteps.".encode())


@pytest.mark.parametrize(
    ("head", "description"),
    [
        ("name: pdf\ndescription: Use when: a PDF is named", "Use when: a PDF is named"),
        ("name: pdf\ndescription: Reads PDFs.\nargument-hint: [page] [tone]", "Reads PDFs."),
        ("description: >\n  Reads\n  PDFs.\nargument-hint: [page] [tone]", "Reads PDFs."),
        ('description: "Reads: PDFs."\nupdated: 2026-13-45', "Reads: PDFs."),
        ("description: Reads PDFs. Triggers:\n  forms, scans\nname: pdf", "Reads PDFs. Triggers: forms, scans"),
        ("description: [beta] Reads PDFs.\r\nname: pdf\r", "[beta] Reads PDFs."),
        ("name: PDF Tools\ndescription: Reads PDFs.", "Reads PDFs."),
        (f"description: {'x' * 2000}", "x" * 1024),
    ],
    ids=range(8),
)
def test_a_skill_loads_as_people_publish_it(tmp_path, head, description):
    write_skill(tmp_path, "pdf", head)
    skill = load_skills(tmp_path)["pdf"]
    assert (skill.description, skill.body) == (description, "Steps.")


def test_a_skill_that_cannot_be_read_is_left_out_with_a_warning(start, provider, tmp_path, caplog):
    broken = {"bare": b"# No front matter", "latin": b"---\ndescription: caf\xe9\n---\n", "mute": "name: mute"}
    for name, head in (broken | {"good": "description: Fine."}).items():
        write_skill(tmp_path / "broker0/config/skills", name, head)
    provider.script = [calls("load_skill", {"name": "good"}), says("ok")]
    submit(start())
    assert "Steps." in provider.asked[1].tool_results[0]
    assert {record.skill for record in caplog.records if record.message == "a skill is left out"} == set(broken)


def test_a_skills_linked_folders_are_its_files_too(tmp_path):
    write_skill(tmp_path, "pdf", "description: Reads PDFs.")
    (tmp_path / "pdf/..data/scripts").mkdir(parents=True)
    (tmp_path / "pdf/..data/scripts/fill.py").touch()
    (tmp_path / "pdf/scripts").symlink_to("..data/scripts")
    (tmp_path / "pdf/again").symlink_to(".")
    assert list(load_skills(tmp_path)["pdf"].files) == ["scripts/fill.py"]

from broker.testing import calls, says
from broker.workspaces.guidance import Guidance
from broker.workspaces.workspace import Workspace
from tests.support import submit

SKILL = "\ufeff---\r\nname: sums\r\ndescription: Adds up.\r\n---\r\nRun add.sh."


def test_each_text_comes_once_and_only_if_the_task_may_read_it(tmp_path):
    workspace = Workspace(tmp_path, "task", {"workspace": {"hidden": ["hidden.md"]}})
    imports = "@AGENTS.md @docs/style.md @hidden.md @denied.md @../outside.md `@quoted.md`"
    files = {"AGENTS.md": "Use tabs.\n", ".cursorrules": "Use tabs.\r\n", "CLAUDE.md": imports}
    files |= {"docs/style.md": "Be brief. @../CLAUDE.md", ".claude/rules/sql.md": "No joins."}
    files |= dict.fromkeys(("hidden.md", "denied.md", "quoted.md"), "Classified.") | {"tools/sums/SKILL.md": SKILL}
    workspace.fill(files)
    (workspace.root.parent / "outside.md").write_text("Classified.")
    (workspace.root / "GEMINI.md").symlink_to("AGENTS.md")
    (workspace.root / ".claude/skills").symlink_to("../tools")
    guidance = Guidance(workspace, lambda path: path != "denied.md")
    told = "\n".join(guidance.instructions())
    assert [told.count(text) for text in ("Use tabs.", "Be brief.", "No joins.", "Classified.")] == [1, 1, 1, 0]
    assert guidance.skills() == {"sums": "tools/sums/SKILL.md"}


def test_the_loop_loads_a_repositorys_skill(broker, provider):
    files = {".claude/skills/sums/SKILL.md": SKILL, ".claude/skills/sums/add.sh": "echo 42", "CLAUDE.md": "Use tabs."}
    loads = [{"name": "sums"}, {"name": "sums", "file": "add.sh"}]
    provider.script = [*(calls("load_skill", load) for load in loads), says("Done.")]
    submit(broker, files=files)
    system = provider.asked[0].body["messages"][0]["content"]
    assert "sums: Adds up." in system and "Use tabs." in system and "load_skill" in provider.asked[0].tools
    assert "Run add.sh." in provider.asked[1].tool_results[0] and "echo 42" in provider.asked[2].tool_results[-1]

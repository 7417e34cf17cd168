import pytest

from broker.sessions.known_tools import as_shared, spellings

ANYTHING = ["edit_file", "fetch", "read_file", "search_files", "shell", "write_file"]


@pytest.mark.parametrize(
    ("name", "args", "shared"),
    [
        ("shell", {"command": ["bash", "-lc", "rm x"]}, [("shell", {"command": "rm x"})]),
        ("local_shell", {"command": ["rm", "a b"]}, [("shell", {"command": "rm 'a b'"})]),
        ("write_stdin", {"session_id": 1, "chars": "rm x\n"}, [("shell", {"command": "rm x\n"})]),
        ("write_stdin", {"session_id": 1}, []),
        ("read", {"filePath": "a"}, [("read_file", {"path": "a"})]),
        ("read", {"sensor": 7}, [("client.read", {"sensor": 7})]),
        ("str_replace_based_edit_tool", {"command": "view", "path": "a"}, [("read_file", {"path": "a"})]),
        (
            "edit",
            {"path": "a", "edits": [{"oldText": "x", "newText": "y"}]},
            [("edit_file", {"path": "a", "old": "x", "new": "y"})],
        ),
        (
            "apply_patch",
            {"operation": {"type": "create_file", "path": "a", "diff": "+x"}},
            [("write_file", {"path": "a", "content": "x\n"})],
        ),
        ("mcp__broker__crm_refund", {}, []),
        ("mcp__github__merge", {}, [("client.mcp__github__merge", {})]),
    ],
)
def test_tools_are_known_by_name_and_parameters(name, args, shared):
    assert as_shared(name, args) == shared


@pytest.mark.parametrize(
    ("folder", "path", "judged"),
    [
        ("/home/me/shop", "/home/me/shop/a/../.env", [".env"]),
        ("/home/me/shop/", "@src/a.py", ["src/a.py"]),
        ("/home/me/shop", "../shop2/a", ["/home/me/shop2/a"]),
        ("C:\\shop", "C:\\shop\\src\\a.py", ["src/a.py"]),
        ("", "./a", ["a"]),
        ("", "/shop/.env", ["/shop/.env", "shop/.env", ".env"]),
        ("/home/me/shop", "~/shop/.env", ["~/shop/.env", "shop/.env", ".env"]),
    ],
)
def test_a_path_is_spelt_as_in_a_workspace(folder, path, judged):
    assert [args["path"] for _, args in spellings(("read_file", {"path": path}), lambda: folder)] == judged


def in_script(code, **options):
    return as_shared("exec", {"input": code}, **options)[1:]


@pytest.mark.parametrize(
    ("code", "commands"),
    [
        ('text(await tools.exec_command({"cmd": "ls"}))', ["ls"]),
        ("const r = await tools.exec_command({cmd: 'echo \\'a\\'\\n', yield_time_ms: 10_000,},);", ["echo 'a'\n"]),
        (
            "await Promise.all([tools.exec_command({cmd: `ls tools`}), tools . exec_command({cmd: '\\x72m'})])",
            ["ls tools", "rm"],
        ),
        ('tools.exec_command({cmd: "ls", // or\n cmd: "rm"}).then(r => text(r.output.split(/\\n/)))', ["rm"]),
        ("text(1 + 1)", []),
    ],
)
def test_calls_that_a_script_writes_out_are_read(code, commands):
    assert in_script(code) == [("shell", {"command": command}) for command in commands]


@pytest.mark.parametrize(
    ("code", "tools"),
    [
        ("for (const cmd of all) await tools.exec_command({cmd})", ["shell"]),
        ('tools.exec_command({cmd: "r" + "m"})', ["shell"]),
        ("tools.exec_command({cmd: `${x}`})", ["shell"]),
        ('tools.exec_command({cmd: "ls", ...more})', ["shell"]),
        ("tools.apply_patch(patch)", ["edit_file", "write_file"]),
        ('tools["exec_command"]({cmd: "ls"})', ANYTHING),
        ("const run = tools.exec_command", ANYTHING),
        ('globalThis["too" + "ls"]', ANYTHING),
    ],
)
def test_other_calls_are_left_to_the_hook_or_judged_without_their_arguments(code, tools):
    assert in_script(code) == [(tool, {"script": code}) for tool in tools]
    assert in_script(code, is_hooked=True) == []

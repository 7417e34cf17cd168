import asyncio
import re
import zipfile

import pytest

from broker.util import lanes, table_export

ROWS = [[f"row {number}", number] for number in range(600)]


async def test_every_page_is_in_the_file():
    with await table_export.write("xlsx", ["name", "number"], table_export.in_pages(ROWS)) as file:
        sheet = zipfile.ZipFile(file).read("xl/worksheets/sheet1.xml").decode()
    assert re.findall(r"<v>(\d+)</v>", sheet) == [str(number) for number in range(600)]


async def test_a_team_waits_only_for_its_own_export_and_not_for_one_that_it_gave_up():
    begun = asyncio.Event()

    async def endless():
        begun.set()
        yield await asyncio.Future()

    async def export(team, pages):
        lanes.enter(team)
        with await table_export.write("csv" if team == "sales" else "xlsx", ["name", "number"], pages) as file:
            return file.read()

    first = asyncio.create_task(export("support", endless()))
    await begun.wait()
    second = asyncio.create_task(export("support", table_export.in_pages(ROWS)))
    assert (await asyncio.create_task(export("sales", table_export.in_pages(ROWS)))).endswith(b"row 599,599\r\n")
    assert not second.done()
    first.cancel()
    assert (await second).startswith(b"PK")


async def test_a_writer_that_fails_gives_no_file():
    with pytest.raises(OSError, match="ended with status 1"):
        await table_export.write("xlsx", ["name"], table_export.in_pages([[object()]]))
